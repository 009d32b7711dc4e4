"""What a run stores: its directory, saved models, metrics, provenance and W&B log."""
