"""Allocate a node's GPUs to the jobs of a sweep, with one lock file per GPU."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from cois_lightning.errors import UserError

_VISIBLE_DEVICES_VARIABLE = "CUDA_VISIBLE_DEVICES"
_POLL_INTERVAL_SECONDS = 0.2


def list_visible_gpus() -> list[str]:
    """List the CUDA GPUs that this process may use.

    Returns:
        Their indices or UUIDs, in the format of `CUDA_VISIBLE_DEVICES`.

    Raises:
        UserError: If there is none.
    """
    if _VISIBLE_DEVICES_VARIABLE in os.environ:
        entries = os.environ[_VISIBLE_DEVICES_VARIABLE].replace(",", " ").split()
        gpu_ids = [entry for entry in entries if entry != "-1"]
    else:
        import torch

        gpu_ids = [str(index) for index in range(torch.cuda.device_count())]
    if not gpu_ids:
        raise UserError("There is no CUDA GPU here. On a CPU, use hydra/launcher=joblib.")
    return gpu_ids


@contextmanager
def reserve_gpus(gpu_count: int, lock_directory: Path) -> Iterator[dict[str, str]]:
    """Wait for free GPUs, and hold them for the duration of the block.

    Args:
        gpu_count: The number of GPUs to reserve. With 0, nothing is reserved.
        lock_directory: The directory of lock files, which the sweep's jobs share.

    Yields:
        The environment variables that restrict a process to the reserved GPUs.

    Raises:
        UserError: If fewer than `gpu_count` GPUs are visible.
    """
    if not gpu_count:
        yield {}
        return
    gpu_ids = list_visible_gpus()
    if gpu_count > len(gpu_ids):
        raise UserError(
            f"trainer.devices is {gpu_count}, and this machine has {len(gpu_ids)} (cuda). "
            "Lower trainer.devices."
        )
    lock_directory.mkdir(parents=True, exist_ok=True)
    reserved_ids: list[str] = []
    with ExitStack() as gpu_locks:
        # One job acquires at a time, or two could deadlock with half of their GPUs each.
        with FileLock(lock_directory / "turn"):
            while len(reserved_ids) < gpu_count:
                for index, gpu_id in enumerate(gpu_ids):
                    if gpu_id in reserved_ids or len(reserved_ids) == gpu_count:
                        continue
                    with suppress(Timeout):
                        gpu_locks.enter_context(FileLock(lock_directory / str(index), timeout=0))
                        reserved_ids.append(gpu_id)
                if len(reserved_ids) < gpu_count:
                    time.sleep(_POLL_INTERVAL_SECONDS)
        yield {_VISIBLE_DEVICES_VARIABLE: ",".join(reserved_ids)}
