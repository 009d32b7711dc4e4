"""The functions that load each choice of `data=` as an `ImageDataset`."""
