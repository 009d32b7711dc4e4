"""The path resolver, which maps the rows of a table to files.

`tables` is the entry point for a table or a data frame, and `resolution.match_names` for two
lists of names.
"""
