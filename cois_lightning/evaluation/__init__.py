"""Metrics, confidence intervals, paired tests and prediction-powered inference (PPI++)."""
