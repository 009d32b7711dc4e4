"""Seeds for randomized tests."""

import pytest

FAST_SEED_COUNT = 20


def make_seed_params(seed_count):
    """Return `seed_count` seeds for `parametrize`; those from `FAST_SEED_COUNT` on are slow."""
    return [
        pytest.param(seed, marks=() if seed < FAST_SEED_COUNT else pytest.mark.slow)
        for seed in range(seed_count)
    ]
