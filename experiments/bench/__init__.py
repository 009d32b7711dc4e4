"""Benchmarks of the `cois` commands against baselines. `make bench` runs them all."""
