"""Prediction, explanation, evaluation and export with saved models.

This file imports nothing, so that the scores file reader can be used without torch.
"""
