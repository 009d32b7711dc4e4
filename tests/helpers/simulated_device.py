"""A simulated GPU: CPU arithmetic under the restrictions of CUDA and Apple's MPS.

A tensor on the device is an ordinary tensor whose storage is registered in `DeviceMemory`, and
whose `.device` is `cpu:1`. The simulation runs in one process and has no kernels, so it does not
test speed, DDP, or the workspace memory of a real backend.
"""

import weakref
from contextlib import contextmanager

import pytest
import torch
from pytorch_lightning.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from cois_lightning.runtime import hardware

DEVICE = torch.device("cpu", 1)
HOST = torch.device("cpu")
_CROSS_DEVICE_OPERATORS = {"copy_", "set_", "_has_compatible_shallow_copy_type"}
# These accept indices on the host for a tensor on the device.
_INDEXING_OPERATORS = {"index", "index_put", "index_put_", "_index_put_impl_"}
_NONDETERMINISTIC_OPERATORS = {
    "_adaptive_avg_pool2d_backward",
    "_roi_pool_backward",
    "adaptive_max_pool2d_backward",
    "avg_pool3d_backward",
    "reflection_pad2d_backward",
    "upsample_bicubic2d_backward",
}


class DeviceMemory:
    """The storages that are allocated on the simulated device.

    Attributes:
        capacity_bytes: An allocation beyond this total raises `torch.OutOfMemoryError`.
        used_bytes: The total size of the live storages.
        peak_bytes: The maximum of `used_bytes`.
        out_of_memory_count: The number of failed allocations.
    """

    def __init__(self, capacity_bytes):
        self.capacity_bytes = capacity_bytes
        self.used_bytes = 0
        self.peak_bytes = 0
        self.out_of_memory_count = 0
        self._bytes_by_storage_id = {}

    def __contains__(self, tensor):
        """Check whether `tensor` is on the device."""
        return _get_storage_id(tensor) in self._bytes_by_storage_id

    def get_device(self, tensor):
        """Return `DEVICE` or `HOST`."""
        return DEVICE if tensor in self else HOST

    def allocate(self, tensor):
        """Register the storage of `tensor` until it is garbage-collected, and return `tensor`."""
        if tensor in self:
            return tensor
        storage = tensor.untyped_storage()
        byte_count = storage.nbytes()
        if self.used_bytes + byte_count > self.capacity_bytes:
            self.out_of_memory_count += 1
            raise torch.OutOfMemoryError(
                f"The simulated device is out of memory: {byte_count} bytes requested, "
                f"{self.used_bytes} of {self.capacity_bytes} in use."
            )
        self._bytes_by_storage_id[id(storage)] = byte_count
        self.used_bytes += byte_count
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)
        weakref.finalize(storage, self._release_storage, id(storage))
        return tensor

    def move_in_place(self, tensor, device):
        """Assign `tensor`, whose storage must have no alias, to `device`, and return it."""
        if device == DEVICE:
            return self.allocate(tensor)
        self._release_storage(_get_storage_id(tensor))
        return tensor

    def _release_storage(self, storage_id):
        """Unregister a storage, if it is registered."""
        self.used_bytes -= self._bytes_by_storage_id.pop(storage_id, 0)


def _get_storage_id(tensor):
    """Return the identity of the storage that `tensor` and its views share."""
    return id(tensor.untyped_storage())


def _collect_tensors(values):
    """Return the non-meta tensors in `values` and in its nested lists and tuples."""
    tensors = []
    for value in values:
        if isinstance(value, list | tuple):
            tensors += _collect_tensors(value)
        elif isinstance(value, Tensor) and not value.is_meta:
            tensors.append(value)
    return tensors


class _OperatorMode(TorchDispatchMode):
    """Reject the calls that a GPU rejects, and allocate each result on its operands' device."""

    def __init__(self, memory):
        super().__init__()
        self.memory = memory

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = operator.__name__.partition(".")[0]
        is_in_backward_pass = torch._C._current_graph_task_id() >= 0
        if name == "zeros" and is_in_backward_pass:
            # Autograd allocates these on the device of a gradient.
            return self.memory.allocate(operator(*args, **kwargs))

        inputs = _collect_tensors((*args, *kwargs.values()))
        operands = inputs
        if name in _INDEXING_OPERATORS and args[0] in self.memory:
            operands = _collect_tensors((args[0], args[2:]))
        runs_on_device = any(operand in self.memory for operand in operands)
        if not runs_on_device or name in _CROSS_DEVICE_OPERATORS:
            return operator(*args, **kwargs)

        self._validate_call(name, operands, args, kwargs)
        result = operator(*args, **kwargs)
        input_storage_ids = set(map(_get_storage_id, inputs))
        for output in _collect_tensors([result]):
            if _get_storage_id(output) not in input_storage_ids:
                self.memory.allocate(output)
        return result

    def _validate_call(self, name, operands, args, kwargs):
        """Raise a `RuntimeError` if CUDA or MPS would reject this call of the operator `name`."""
        if any(operand.ndim and operand not in self.memory for operand in operands):
            raise RuntimeError(f"{name} got tensors on two devices")
        if any(operand.dtype == torch.float64 for operand in operands):
            raise RuntimeError(f"{name} got float64, which MPS does not support")
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"{name} got a CPU generator for tensors on the device")
        if name in _NONDETERMINISTIC_OPERATORS:
            raise RuntimeError(f"{name} has no deterministic CUDA kernel")
        if name == "_adaptive_avg_pool2d":
            input_width = args[0].shape[-1]
            output_width = args[1][-1]
            if input_width % output_width:
                raise RuntimeError(
                    f"{name} got input width {input_width}, but MPS requires a multiple of the "
                    f"output width {output_width}"
                )


class _DeviceTransfer(torch.autograd.Function):
    """Copy a tensor to a device, and its gradient back to the source device."""

    @staticmethod
    def forward(context, tensor, memory, device):
        context.memory = memory
        context.source_device = memory.get_device(tensor)
        return memory.move_in_place(tensor.clone(), device)

    @staticmethod
    def backward(context, gradient):
        return context.memory.move_in_place(gradient.clone(), context.source_device), None, None


class _PlacementMode(TorchFunctionMode):
    """Implement `.device`, `.to`, `.cpu` and `device=` for the simulated device."""

    def __init__(self, memory):
        super().__init__()
        self.memory = memory

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        memory = self.memory
        kwargs = kwargs or {}
        source_device = None
        if args and isinstance(args[0], Tensor) and not args[0].is_meta:
            source_device = memory.get_device(args[0])

        if source_device and getattr(function, "__self__", None) is Tensor.device:
            return source_device
        if source_device == DEVICE and function in (Tensor.numpy, Tensor.__array__):
            raise RuntimeError(f"NumPy cannot read a tensor on {DEVICE}")
        if source_device == DEVICE and function is torch.nn.functional.one_hot:
            # Its internal allocation bypasses this mode, and would be on the host.
            host_indices = memory.move_in_place(args[0].clone(), HOST)
            return memory.allocate(function(host_indices, *args[1:], **kwargs))

        target_device = self._get_target_device(function, source_device, args, kwargs)
        if target_device is None:
            return function(*args, **kwargs)
        args, kwargs = tree_map_only(torch.device, lambda _: HOST, (args, kwargs))
        result = function(*args, **kwargs)
        if not isinstance(result, Tensor) or result.is_meta:
            return result
        if memory.get_device(result) == target_device:
            return result
        if function in (Tensor.to, Tensor.cpu, torch.as_tensor):
            return _DeviceTransfer.apply(result, memory, target_device)
        return memory.move_in_place(result, target_device)

    def _get_target_device(self, function, source_device, args, kwargs):
        """Return the CPU or simulated device that a call requests for its result, or `None`."""
        requested = kwargs.get("device")
        if function is Tensor.to and len(args) > 1 and not isinstance(args[1], torch.dtype):
            requested = self.memory.get_device(args[1]) if isinstance(args[1], Tensor) else args[1]
        elif function is Tensor.cpu:
            requested = HOST
        elif function in (Tensor.new_tensor, Tensor.__deepcopy__):
            requested = requested or source_device
        if not requested:
            return None
        device = torch.device(requested)
        return device if device.type == "cpu" else None


@contextmanager
def simulate_device(capacity_bytes=float("inf")):
    """Make COIS select a simulated device of `capacity_bytes`, and yield its `DeviceMemory`."""
    memory = DeviceMemory(capacity_bytes)
    root_device = property(lambda _: DEVICE, lambda *_: None)
    with pytest.MonkeyPatch.context() as patch, _PlacementMode(memory), _OperatorMode(memory):
        patch.setattr(hardware, "select_device", lambda *_: DEVICE)
        patch.setattr(hardware.Hardware, "batch_size", 64)
        patch.setattr(SingleDeviceStrategy, "root_device", root_device)
        yield memory
