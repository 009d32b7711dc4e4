"""Simulated coverage of the intervals of runs and of summaries."""
