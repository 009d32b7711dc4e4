"""Build and evaluate the built-in model."""
