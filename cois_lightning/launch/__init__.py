"""Start runs: the Hydra entry point, sweeps, process spawning and signal handling."""
