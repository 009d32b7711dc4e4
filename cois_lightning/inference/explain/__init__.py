"""Attribute a model's output to image regions, and render the result for `cois explain`."""
