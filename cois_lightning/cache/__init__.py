"""The feature cache: its keys, the evaluation of the feature graph, and the files on disk."""
