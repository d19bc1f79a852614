"""A tensor that reports cuda:0 and holds its values on the CPU, and the rules for each operation on it."""

import os

import torch
from torch._subclasses.fake_tensor import FakeTensorMode, in_kernel_invocation_manager
from torch.utils._python_dispatch import TorchDispatchMode

from tests.gpu.stand_in.device import CUDA, gpu, place_in_package

_COPIES = {"_to_copy", "copy_", "_foreach_copy_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index", "_unsafe_index_put"}
_TAKE_HOST_SCALARS = _INDEXING | {"fill_", "masked_fill", "masked_fill_"}
_READ_VALUES = {"_local_scalar_dense", "equal", "nonzero", "bincount", "masked_select", "_unique2", "unique_dim"}
# The places of the two factors among the arguments.
_PRODUCTS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2)}
_CONVOLUTIONS = {"convolution": (0, 1)}


class GpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    copied_by = None
    """The side stream, and the number there, of the copy that made it."""
    is_recorded = False

    def __new__(cls, values):
        gpu.allocate(values.untyped_storage())
        layout = (values.shape, values.stride(), values.storage_offset())
        self = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=CUDA)
        self.values_on_cpu = values
        return self

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {})

    def __repr__(self):
        return f"GpuTensor({self.values_on_cpu})"

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, **options):
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")

    def record_stream(self, stream):
        self.is_recorded = True


class GpuMode(TorchDispatchMode):
    """Catches the operations that make a tensor on the device from none that is there."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {})


def _tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


def _map(function, value):
    """Several times as fast as torch's tree_map, which would be most of a test's time."""
    if isinstance(value, torch.Tensor):
        return function(value)
    return type(value)([_map(function, item) for item in value]) if type(value) in (list, tuple) else value


def _unwrapped(tensor):
    return tensor.values_on_cpu if isinstance(tensor, GpuTensor) else tensor


def _dispatch(operation, args, kwargs):
    tensors = list(_tensors_in((*args, *kwargs.values())))
    on_gpu = [tensor for tensor in tensors if isinstance(tensor, GpuTensor)]
    ends_on_gpu = kwargs["device"].type == "cuda" if kwargs.get("device") else bool(on_gpu)
    if not (on_gpu or ends_on_gpu):
        return operation(*args, **kwargs)

    name, on_host = operation.overloadpacket.__name__, [t for t in tensors if not isinstance(t, GpuTensor)]
    _refuse_misuse(kwargs, on_gpu)
    if on_gpu and on_host and name not in _COPIES:
        _refuse_mixed_devices(operation, name, args, on_host)
    crosses = ends_on_gpu != bool(on_gpu) if name == "_to_copy" else name == "copy_" and bool(on_host)
    is_blocking = crosses and not (kwargs.get("non_blocking") or args[2:] == (True,))
    if is_blocking or name in _READ_VALUES or (name in _INDEXING and _indexing_waits(args, on_host)):
        gpu.wait()

    result = _compute(operation, name, args, kwargs, crosses)
    if operation._schema.is_mutable:
        if torch.Tag.inplace_view in operation.tags:  # the wrapper's own shape must follow
            with torch._C._DisableTorchDispatch(), in_kernel_invocation_manager(FakeTensorMode()):
                operation(*args, **kwargs)
        given = {id(_unwrapped(tensor)): tensor for tensor in tensors}
        return _map(lambda tensor: given[id(tensor)] if id(tensor) in given else GpuTensor(tensor), result)
    if not ends_on_gpu:
        return result
    result = _map(GpuTensor, result)
    if crosses:
        _note_upload(args[0], result, is_blocking)
    return result


def _refuse_misuse(kwargs, on_gpu):
    if os.getpid() != gpu.process:
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    if kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    # A real GPU would say nothing about these two, and now and then compute with the wrong values.
    for tensor in on_gpu:
        if tensor.copied_by and (stream := tensor.copied_by[0]) is not gpu.stream:
            if gpu.stream.waited_for[stream] < tensor.copied_by[1]:
                raise RuntimeError("A tensor is used before its copy on another stream is known to be done.")
            if not tensor.is_recorded:
                raise RuntimeError("A tensor from another stream is used without record_stream.")


def _refuse_mixed_devices(operation, name, args, on_host):
    takes_scalars = name in _TAKE_HOST_SCALARS or torch.Tag.pointwise in operation.tags or name.startswith("_foreach")
    indices = {id(index) for index in args[1]} if name in _INDEXING and isinstance(args[0], GpuTensor) else set()
    strays = [tensor for tensor in on_host if id(tensor) not in indices and not (takes_scalars and tensor.ndim == 0)]
    if strays or (name.endswith("_") and args[0] is on_host[0]):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu ({operation})")


def _indexing_waits(args, on_host):
    """A mask must be counted, and indices or a value on the host must be copied."""
    return bool(on_host) or any(index is not None and index.dtype == torch.bool for index in args[1])


def _compute(operation, name, args, kwargs, crosses):
    args = list(_map(_unwrapped, args))
    kwargs = {key: torch.device("cpu") if key == "device" else _map(_unwrapped, value) for key, value in kwargs.items()}
    if factors := _tf32_factors(name, args):
        gpu.tf32[place_in_package()] += 1
        args = [_as_tf32(value) if place in factors else value for place, value in enumerate(args)]
    if name in ("_softmax", "_log_softmax") and args[2]:  # half_to_float, which only CUDA has
        args = [args[0].float(), args[1], False]
    if name == "_to_copy" and crosses:
        kwargs.pop("pin_memory", None)
    return operation(*args, **kwargs)


def _tf32_factors(name, args):
    if name in _PRODUCTS and args[0].dtype == torch.float32 and torch.backends.cuda.matmul.allow_tf32:
        return _PRODUCTS[name]
    if name in _CONVOLUTIONS and args[0].dtype == torch.float32 and torch.backends.cudnn.allow_tf32:
        return _CONVOLUTIONS[name]
    return ()


def _as_tf32(values):
    """Rounds away the last 13 bits of the mantissa."""
    return ((values.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)


def _note_upload(source, copy, is_blocking):
    on_side_stream = gpu.stream is not gpu.default_stream
    if on_side_stream:
        gpu.stream.copies += 1
        copy.copied_by = gpu.stream, gpu.stream.copies
    overlaps = on_side_stream and not is_blocking and getattr(source, "was_pinned", False)
    gpu.copied_bytes["overlapped" if overlaps else "in line"] += source.nbytes
