"""A pretend accelerator, "gpu", that computes on the CPU, follows CUDA's rules and counts its work.

    model = mp.load(folder, device="gpu:0")
    with pretend_gpu.counting() as counts:
        mp.patch_heads(model, pairs)
    counts["launch"], counts["upload"], counts["sync"], counts["bytes down"]

Importing it registers a backend for the life of the process, so give it a process of its own.
"""

import functools
import gc
import sys
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
CPU = torch.device("cpu")
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.baddbmm}
FREE = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided, aten._unsafe_view}
# The host needs their result, or its size.
WAITING = {
    aten._local_scalar_dense,
    aten._unique2,
    aten.allclose,
    aten.bincount,
    aten.equal,
    aten.masked_select,
    aten.nonzero,
    aten.unique_consecutive,
    aten.unique_dim,
}


@dataclass
class Rules:
    """What kind of device this is. Set the fields of `rules`."""

    float64: bool = True  # False is Apple's MPS
    tf32: bool = False  # rounds the inputs of matrix products
    largest: float = float("inf")  # a tensor of more bytes doesn't fit

    def reset(self):
        self.__init__()


@dataclass
class Clock:
    """This thread's CPU seconds, inside the device's operations and outside them."""

    device: float = 0.0
    host: float = 0.0
    operations: int = 0


rules = Rules()
_counters: list[tuple[Counter, str | None]] = []
_clocks: list[Clock] = []


@contextmanager
def counting(blame=None):
    """Counts "launch", "upload", "sync" (a wait), "peer" (a copy between GPUs) and "bytes down".

    ("flops", inner, outer) has the arithmetic of the products with matrices of that shape.
    With `blame`, part of a path, counts are also kept under (kind, the innermost such file and line).
    """
    counts = Counter()
    _counters.append((counts, blame))
    try:
        yield counts
    finally:
        _counters.pop()


@contextmanager
def timing():
    """Gives a `Clock`, which is right once the block has ended. Dispatch is part of the device's time.

    The part of dispatch that runs outside this file is estimated, and errs low. So host time errs high, and
    by more where there are more operations.
    """
    with _clocked() as clock:
        yield clock
    unseen = _unseen_seconds()
    clock.device += unseen * clock.operations
    clock.host -= unseen * clock.operations


@contextmanager
def _clocked():
    clock = Clock()
    _clocks.append(clock)
    gc.freeze()  # or one collection of all that was imported would outweigh a short block
    start = time.thread_time()
    try:
        yield clock
    finally:
        clock.host = time.thread_time() - start - clock.device
        gc.unfreeze()
        _clocks.pop()


def _unseen_seconds():
    """What torch spends on an operation before and after it calls us: all the host time of a bare loop.

    The loop has a model's mix of operations, because views and products cost more to dispatch than a sum.
    """
    x, weight = torch.ones(2, 4, 4, device="gpu:0"), torch.ones(4, 4, device="gpu:0")
    with _clocked() as clock, torch.no_grad():
        for _ in range(100):
            y = torch.nn.functional.linear(torch.layer_norm(x, [4]), weight, weight[0])
            heads = y.view(2, 4, 2, 2).transpose(1, 2)
            (heads @ heads.mT * 0.5).softmax(-1).sum(1) + x
    return clock.host / clock.operations


def _count(kind, amount=1):
    for counts, blame in _counters:
        counts[kind] += amount
        if blame and (line := _innermost(blame)):
            counts[kind, line] += amount


def _innermost(path):
    frame = sys._getframe()
    while frame and path not in frame.f_code.co_filename:
        frame = frame.f_back
    return frame and f"{frame.f_code.co_filename.split(path)[-1]}:{frame.f_lineno}"


class OnDevice(torch.Tensor):
    """A tensor that claims to be on a GPU. Its values are in `host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host, device):
        if host.dtype == torch.float64 and not rules.float64:
            raise TypeError(
                "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64."
            )
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        self = cls._make_wrapper_subclass(cls, host.shape, **layout, device=_numbered(device))
        self.host = host
        return self

    def __tensor_flatten__(self):  # makes Module.to swap parameters, which keeps tied weights tied
        return ["host"], self.device

    @staticmethod
    def __tensor_unflatten__(inner, device, *_):
        return OnDevice(inner["host"], device)

    def __repr__(self):
        return f"{self.host!r}"[:-1] + f", device='{self.device}')"

    def data_ptr(self):  # accelerate takes weights with one address to be tied
        return self.host.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first.")
        return self.detach().cpu().numpy()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _dispatch(op, *args, **(kwargs or {}))


def _dispatch(op, *args, **kwargs):
    if not _clocks:
        return _run(op, args, kwargs)
    start = time.thread_time()
    try:
        return _run(op, args, kwargs)
    finally:
        _clocks[-1].operations += 1
        _clocks[-1].device += time.thread_time() - start


def _run(op, args, kwargs):
    device = _destination(op, args, kwargs)
    _count_work(op, args, kwargs, device)
    found = _compute(op, args, kwargs)
    if torch.Tag.inplace_view in op.tags:
        return return_and_correct_aliasing(op, args, kwargs, args[0])
    if op._schema.is_mutable:
        return kwargs.get("out", args[0])
    if not _is_gpu(device):
        return found
    return _map(lambda x: _placed(x, device, fresh=not op.is_view), found)


def _destination(op, args, kwargs):
    """Where the result goes. Tensors must share a device, but for 0-dim CPU tensors and CPU indices."""
    kind = op.overloadpacket
    if kind is aten.copy_:
        return args[0].device
    if kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'gpu' device type for generator but found 'cpu'")
    if kind in INDEXING:
        args = (args[0], [index for index in _tensors(args[1]) if index.device != CPU], *args[2:])
    tensors = _tensors([*args, *kwargs.values()])
    scalars_pass = kind not in (aten.cat, aten.stack)
    places = {x.device for x in tensors if x.ndim or x.device != CPU or not scalars_pass}
    if op._schema.is_mutable:
        places.add(args[0].device if isinstance(args[0], torch.Tensor) else tensors[-1].device)
    if len(places) > 1:
        found = " and ".join(sorted(map(str, places)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {found} (in {op})")
    return _numbered(kwargs.get("device") or places.pop())


def _count_work(op, args, kwargs, device):
    kind = op.overloadpacket
    if kind in (aten.copy_, aten._to_copy):
        _count_copy(args[1] if kind is aten.copy_ else args[0], device)
        return
    if op.is_view or kind in FREE:
        return
    if kind in INDEXING:
        _count("upload", sum(index.device == CPU for index in _tensors(args[1])))
        _count("sync", sum(index.device != CPU and index.dtype == torch.bool for index in _tensors(args[1])))
    if kind in PRODUCTS:
        left, right = args[-2:]
        _count(("flops", *right.shape[-2:]), 2 * left.numel() * right.shape[-1])
    size_unknown = op is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None
    _count("sync" if kind in WAITING or size_unknown else "launch")


def _count_copy(source, target):
    if source.device == target:
        _count("launch")
    elif source.device == CPU:
        _count("upload")
    elif target == CPU:
        _count("sync")
        _count("bytes down", source.nbytes)
    else:
        _count("peer")


def _compute(op, args, kwargs):
    plain = _map(_host, args)
    if rules.tf32 and op.overloadpacket in PRODUCTS:
        plain = (*plain[:-2], *map(_tf32, plain[-2:]))
    options = {name: CPU if name == "device" and _is_gpu(x) else _map(_host, x) for name, x in kwargs.items()}
    if op is aten.histc.default:  # CUDA's takes integers too
        return op(plain[0].double(), *plain[1:], **options).to(plain[0].dtype)
    return op(*plain, **options)


def _placed(x, device, fresh):
    if not isinstance(x, torch.Tensor):
        return x
    if fresh and x.nbytes > rules.largest:
        raise torch.OutOfMemoryError(f"gpu out of memory. Tried to allocate {x.nbytes} bytes")
    return OnDevice(x, device)


def _is_gpu(device):
    return device is not None and device.type == "gpu"


def _numbered(device):
    return torch.device("gpu", 0) if _is_gpu(device) and device.index is None else device


def _map(fn, x):
    return type(x)(_map(fn, part) for part in x) if type(x) in (list, tuple) else fn(x)


def _tensors(x):
    if type(x) in (list, tuple):
        return [tensor for part in x for tensor in _tensors(part)]
    return [x] if isinstance(x, torch.Tensor) else []


def _host(x):
    return x.host if isinstance(x, OnDevice) else x


def _tf32(x):
    """Rounded to 10 bits of mantissa."""
    if x.dtype != torch.float32:
        return x
    return ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def _register():
    _setup_privateuseone_for_python_backend("gpu")
    # The backend has a worker thread for one device only, and inference_mode(False) would undo a global setting.
    on_this_thread = torch.autograd.set_multithreading_enabled(False)
    torch.autograd._engine_run_backward = on_this_thread(torch.autograd._engine_run_backward)
    torch.accelerator.empty_cache = lambda: None  # accelerate calls it, and the backend has no allocator

    # Factories have no tensor to dispatch on, and torch.tensor(..., device=) copies with Python dispatch turned off.
    library = torch.library.Library("aten", "IMPL")
    ranges = (aten.arange.default, aten.arange.start, aten.arange.start_step)
    for op in (aten.empty.memory_format, aten.empty_strided.default, aten.eye.default, aten.eye.m, *ranges):
        library.impl(op, functools.partial(_dispatch, op), "PrivateUse1")
    library.impl("_copy_from", lambda source, to, _=False: _dispatch(aten.copy_.default, to, source), "PrivateUse1")
    return library


_library = _register()  # its kernels last as long as it does
