"""Derive independent random seeds from a run's seed."""

import numpy as np


def derive_seed(*entropy: int) -> int:
    """Derive a seed from a sequence of integers.

    Args:
        *entropy: Non-negative integers, such as the run's seed, the epoch and an image's index.

    Returns:
        A 32-bit seed that is statistically independent of those derived from other sequences.
    """
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])
