"""Datasets, image and video I/O, splits, duplicate detection and the DataModule."""
