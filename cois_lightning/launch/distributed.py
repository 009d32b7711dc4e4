"""Spawn one process per device for distributed training, and join them in a process group."""

import os
import socket
import sys
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from multiprocessing.queues import SimpleQueue

import torch
import torch.distributed as dist
from torch import multiprocessing

from cois_lightning.errors import UserError, translate_disk_full_error
from cois_lightning.launch.signals import exit_with_parent, terminate_processes
from cois_lightning.runtime.distributed import DistributedContext

_GRACE_PERIOD_SECONDS = 5  # for the other ranks to exit after one has failed
_USER_ERROR_EXIT_STATUS = 2
# The other ranks wait at a barrier for as long as rank 0 waits for a file lock.
_COLLECTIVE_TIMEOUT = timedelta(days=1)


def get_node_rank(node_count: int) -> int:
    """Read the index of this node from `NODE_RANK` or `SLURM_NODEID`.

    Args:
        node_count: The number of nodes in the run.

    Returns:
        The index, or 0 if there is only one node or neither variable has a number.
    """
    value = os.environ.get("NODE_RANK") or os.environ.get("SLURM_NODEID") or ""
    return int(value) if node_count > 1 and value.isdecimal() else 0


def spawn_ranks(
    function: Callable[[DistributedContext], object],
    device_count: int,
    node_count: int,
    use_cuda: bool,
) -> None:
    """Call `function` in a new process for each device of this node, and wait for all of them.

    Lightning's own launcher would execute the entire command again, and with it an entire sweep.

    Args:
        function: A picklable function, which receives the rank of its process.
        device_count: The number of processes on each node.
        node_count: The number of nodes, each of which makes this call.
        use_cuda: Whether each process uses the CUDA device of its local rank.

    Raises:
        UserError: If a process raises one, or the environment does not describe the nodes.
    """
    error_queue = multiprocessing.get_context("spawn").SimpleQueue()
    rendezvous = _get_rendezvous_environment(node_count)
    join_group = partial(_join_process_group, device_count, node_count, use_cuda, rendezvous)
    process_context = multiprocessing.spawn(
        _run_process, (join_group, function, error_queue), device_count, join=False
    )
    try:
        while not process_context.join(grace_period=_GRACE_PERIOD_SECONDS):
            pass
    except multiprocessing.ProcessExitedException, multiprocessing.ProcessRaisedException:
        if error_queue.empty():
            raise
        raise UserError(error_queue.get()) from None
    finally:
        terminate_processes(process_context.processes)


def _get_rendezvous_environment(node_count: int) -> dict[str, str]:
    """Return `MASTER_ADDR` and `MASTER_PORT`, at which rank 0 listens for the other ranks.

    One node uses a free local port. Several take them from SLURM, or else from the environment.

    Raises:
        UserError: If the environment does not describe `node_count` nodes.
    """
    if node_count == 1:
        with socket.create_server(("127.0.0.1", 0)) as server:  # the system assigns a free port
            address, port = server.getsockname()
    elif "SLURM_JOB_ID" in os.environ and "NODE_RANK" not in os.environ:
        address, port = _get_slurm_address(node_count)
    else:
        address = os.environ.get("MASTER_ADDR")
        port = os.environ.get("MASTER_PORT")
        valid_node_ranks = [str(node_rank) for node_rank in range(node_count)]
        if not (address and port and os.environ.get("NODE_RANK") in valid_node_ranks):
            raise UserError(
                "On each node, set MASTER_ADDR, MASTER_PORT and a NODE_RANK "
                f"from 0 to {node_count - 1}."
            )
    return {"MASTER_ADDR": str(address), "MASTER_PORT": str(port)}


def _get_slurm_address(node_count: int) -> tuple[str, int]:
    """Return the address and port of the first node, if the job step has one task per node.

    Raises:
        UserError: If the SLURM job step does not have `node_count` nodes and as many tasks.
    """
    from pytorch_lightning.plugins.environments import SLURMEnvironment

    for variable in ("SLURM_STEP_NUM_NODES", "SLURM_STEP_NUM_TASKS"):
        if os.environ.get(variable) != str(node_count):
            raise UserError(f"Start the run with `srun --nodes={node_count} --ntasks-per-node=1`.")
    environment = SLURMEnvironment()
    return environment.main_address, environment.main_port


def _run_process(
    local_rank: int,
    join_group: Callable[[int], DistributedContext],
    function: Callable[[DistributedContext], object],
    error_queue: SimpleQueue[str],
) -> None:
    """Run one rank, and send the message of a `UserError` to the parent process."""
    exit_with_parent()
    try:
        with translate_disk_full_error():
            function(join_group(local_rank))
    except UserError as error:
        error_queue.put(str(error))
        sys.exit(_USER_ERROR_EXIT_STATUS)
    dist.destroy_process_group()


def _join_process_group(
    device_count: int, node_count: int, use_cuda: bool, rendezvous: dict[str, str], local_rank: int
) -> DistributedContext:
    """Initialize `torch.distributed` in this process, and return its rank."""
    node_rank = get_node_rank(node_count)
    global_rank = node_rank * device_count + local_rank
    world_size = node_count * device_count
    # These variables tell Lightning that the processes are already running.
    os.environ.update(
        rendezvous,
        RANK=str(global_rank),
        WORLD_SIZE=str(world_size),
        LOCAL_RANK=str(local_rank),
        GROUP_RANK=str(node_rank),
    )
    torch.set_num_threads(max(1, torch.get_num_threads() // device_count))
    if use_cuda:
        torch.cuda.set_device(local_rank)
    backend = "nccl" if use_cuda and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, timeout=_COLLECTIVE_TIMEOUT)
    return DistributedContext(global_rank, world_size, device_count)
