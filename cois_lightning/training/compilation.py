"""Apply `torch.compile` to the training step of runs that are long enough to amortize it."""

from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor

from cois_lightning.structures import Batch

# In a prototype of the paper's recipe on an H100, compiling took 40 s and saved 4 ms per step.
_MIN_STEP_COUNT = 10_000
_MIN_TRITON_COMPUTE_CAPABILITY = 7

type LossFunction = Callable[[Batch], Tensor]


def should_compile(step_count: int, device: torch.device) -> bool:
    """Decide whether compiling is expected to shorten a run.

    Args:
        step_count: The number of training steps in all folds.
        device: The training device.

    Returns:
        True if the run is long enough, and `device` is a CUDA GPU that Triton can compile for.
    """
    if device.type != "cuda":
        return False
    if torch.cuda.get_device_capability(device)[0] < _MIN_TRITON_COMPUTE_CAPABILITY:
        return False
    return find_spec("triton") is not None and step_count >= _MIN_STEP_COUNT


def compile_loss_function(loss_function: LossFunction, use_cuda_graphs: bool) -> LossFunction:
    """Compile a loss function for static shapes, with a fallback to eager mode.

    Args:
        loss_function: Maps a batch to a scalar loss.
        use_cuda_graphs: Whether a GPU replays each step as a CUDA graph. A replay overwrites the
            outputs of the previous step.

    Returns:
        The compiled function.
    """
    mode = "reduce-overhead" if use_cuda_graphs else None
    compiled_function = torch.compile(loss_function, mode=mode, dynamic=False)

    def compute_loss(batch: Batch) -> Tensor:
        """Start a new step, and return its loss."""
        torch.compiler.cudagraph_mark_step_begin()
        # A machine without a C compiler still trains, and torch logs why it is slower.
        with torch._dynamo.config.patch(suppress_errors=True):
            return compiled_function(batch)

    return compute_loss
