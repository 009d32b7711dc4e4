"""Scores files, which `cois predict` writes and `cois review` and `cois summarize` read.

No module in this package imports torch.
"""
