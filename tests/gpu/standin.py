"""A device for machines without one, on which the Triton kernels run under their interpreter.

Its tensors wrap host tensors. Like CUDA it refuses mixed operands and `.numpy()`. It counts the
times that the host would wait for it, and a copy to the host holds NaN until it is waited for.
Registering it changes the whole process, so tests/gpu runs in a process of its own.
"""

import sys
import time
import weakref
from collections import Counter

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

NAME = "standin"
aten = torch.ops.aten
# The host needs a value, or the size of a result.
_SYNCHRONISING_OPS = {
    *(aten._local_scalar_dense, aten.nonzero, aten._unique2, aten.unique_consecutive),
    *(aten.bincount, aten.equal, aten.masked_select),
}
_INDEXING_OPS = {aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_}


class Event:
    def __init__(self, enable_timing=False):
        self.timestamp, self.copies = time.perf_counter(), list(RUNTIME.in_flight)

    def synchronize(self):
        RUNTIME.waits["event"] += 1
        for target, source in self.copies:
            target.copy_(source)
        completed, self.copies = set(map(id, self.copies)), []
        RUNTIME.in_flight = [copy for copy in RUNTIME.in_flight if id(copy) not in completed]

    def elapsed_time(self, end):
        return 1000 * (end.timestamp - self.timestamp)


class Stream:
    def __init__(self, priority=0):
        pass

    def synchronize(self):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def wait_stream(self, other):
        pass

    def record_event(self, event=None):
        return event or Event()


class Graph:
    """Replays the captured operations on the same memory. A capture has no side effects."""

    def capture_begin(self):
        RUNTIME.capturing, self.waits = self, RUNTIME.waits.total()
        self.operations, self.snapshots = [], {}

    def capture_end(self):
        RUNTIME.capturing = None
        for storage, contents in self.snapshots.values():
            storage.copy_(contents)
        assert RUNTIME.waits.total() == self.waits, "the host waited during a capture"

    def run(self, function, arguments, keywords):
        for x in _list_tensors((arguments, keywords)):
            storage = x.untyped_storage()
            self.snapshots.setdefault(storage.data_ptr(), (storage, storage.clone()))
        result = function(*arguments, **keywords)
        self.operations.append((function, arguments, keywords, _list_tensors(result)))
        return result

    @torch.no_grad()
    def replay(self):
        for function, arguments, keywords, results in self.operations:
            for old, new in zip(
                results, _list_tensors(function(*arguments, **keywords)), strict=True
            ):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def _list_tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _run(function, *arguments, **keywords):
    arguments, keywords = tree_map(_unwrap_tensor, (arguments, keywords))
    if RUNTIME.capturing:
        return RUNTIME.capturing.run(function, arguments, keywords)
    return function(*arguments, **keywords)


class Runtime(_DummyBackendModule):
    """What the harness uses of torch.cuda."""

    Event, Stream, CUDAGraph = Event, Stream, Graph
    TOTAL = 2**30

    def __init__(self):
        self.waits, self.in_flight = Counter(), []
        self.capturing = None
        # The argument dtypes of each launched kernel, by module, name and vector size.
        self.launched = {}
        self.allocated = self.peak = 0
        self.limit = self.TOTAL

    def current_stream(self):
        return Stream()

    def set_stream(self, stream):
        pass

    def synchronize(self):
        Event().synchronize()

    def empty_cache(self):
        pass

    def reset_peak_memory_stats(self):
        self.peak = self.allocated

    def memory_allocated(self):
        return self.allocated

    def max_memory_allocated(self):
        return self.peak

    def mem_get_info(self):
        return self.TOTAL - self.allocated, self.TOTAL

    def set_per_process_memory_fraction(self, fraction):
        self.limit = fraction * self.TOTAL

    def allocate(self, storage):
        if not hasattr(storage, "counted"):
            if self.allocated + storage.nbytes() > self.limit:
                raise torch.OutOfMemoryError("the stand-in device is out of memory")
            storage.counted = weakref.finalize(storage, self._add, -storage.nbytes())
            self._add(storage.nbytes())

    def _add(self, size):
        self.allocated += size
        self.peak = max(self.peak, self.allocated)


RUNTIME = Runtime()


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        RUNTIME.allocate(inner.untyped_storage())
        layout = inner.shape, inner.stride(), inner.storage_offset()
        outer = cls._make_wrapper_subclass(cls, *layout, dtype=inner.dtype, device=f"{NAME}:0")
        outer.inner = inner
        return outer

    def __repr__(self):
        return f"{NAME}({self.inner})"

    def __deepcopy__(self, memo):
        return self.clone()

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self):
        raise TypeError(f"can't convert {NAME}:0 device type tensor to numpy")

    def record_stream(self, stream):
        pass

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        keywords, kind = dict(keywords or {}), function.overloadpacket
        if kind is aten.copy_:
            return _copy(*arguments, **keywords)
        _check_operands(function, arguments, keywords)
        moves_to_host = "device" in keywords and keywords["device"].type == "cpu"
        if "device" in keywords:
            keywords["device"] = torch.device("cpu")
        if kind in _SYNCHRONISING_OPS or (moves_to_host and kind is aten._to_copy):
            RUNTIME.waits[kind.__name__] += 1
        if kind is aten.repeat_interleave and keywords.get("output_size") is None:
            RUNTIME.waits[kind.__name__] += 1
        wrappers = {
            id(x.inner): x for x in tree_leaves((arguments, keywords)) if isinstance(x, cls)
        }
        result = _run(function, *arguments, **keywords)

        def wrap(x):
            if moves_to_host or not isinstance(x, torch.Tensor):
                return x
            if id(x) not in wrappers or not function._schema.is_mutable:
                return cls(x)
            if (outer := wrappers[id(x)]).shape != x.shape:  # an `out` was resized
                outer.data = cls(x)
            return outer

        return tree_map(wrap, result)


def _unwrap_tensor(x):
    return x.inner if isinstance(x, OnDevice) else x


def _check_operands(function, arguments, keywords):
    if function.overloadpacket in _INDEXING_OPS and isinstance(arguments[0], OnDevice):
        # CUDA takes indices from the host, and masks, but waits for both.
        for index in arguments[1]:
            if index is not None and (index.is_cpu or index.dtype == torch.bool):
                RUNTIME.waits["index"] += 1
        arguments = arguments[:1] + arguments[2:]
    for x in tree_leaves((arguments, keywords)):
        if isinstance(x, torch.Tensor) and x.is_cpu and x.ndim:
            raise RuntimeError(f"{function}: expected all tensors to be on the same device")


def _copy(target, source, non_blocking=False):
    if target.is_cpu and non_blocking:
        RUNTIME.in_flight.append((target, source.inner.clone()))
        return target.fill_(torch.nan)
    if target.is_cpu != source.is_cpu and not non_blocking:
        RUNTIME.waits["copy"] += 1
    _run(torch.Tensor.copy_, target, source)
    return target


def _wrap_factory(function):
    def make(*arguments, **keywords):
        tensor = _run(function, *arguments, **keywords | {"device": torch.device("cpu")})
        # New device memory is not zero.
        return OnDevice(tensor.fill_(113) if "empty" in function.__name__ else tensor)

    return make


def _launch(kernel, num_programs, *arguments):
    if any(isinstance(x, torch.Tensor) and x.is_cpu for x in arguments):
        raise ValueError(f"{kernel.variants[1].fn.__name__} was wrappers a host tensor")
    assert all(x.is_contiguous() for x in _list_tensors(arguments))
    if num_programs:
        dtypes = [str(getattr(x, "dtype", "")).removeprefix("torch.") for x in arguments]
        function, arguments = kernel.select_variant(tree_map(_unwrap_tensor, arguments))
        vector_size = arguments[-1] if kernel.aligned_indices else 1
        key = function.fn.__module__, function.fn.__name__, vector_size
        assert RUNTIME.launched.setdefault(key, dtypes) == dtypes, "new dtypes need a new binary"
        _run(function[(num_programs,)], *arguments)


def install():
    """Registers the device, with the CUDA back end as its kernels."""
    from harness.data import device_transfer
    from harness.kernels import cuda
    from harness.kernels.cuda import attention, normalisation
    from harness.kernels.cuda.launching import Kernel

    _setup_privateuseone_for_python_backend(NAME, RUNTIME)
    library = RUNTIME.library = torch.library.Library("aten", "IMPL")
    aranges = aten.arange.default, aten.arange.start, aten.arange.start_step
    for function in (aten.empty.memory_format, aten.empty_strided.default, *aranges):
        library.impl(function, _wrap_factory(function), "PrivateUse1")
    library.impl(
        "_copy_from", lambda source, target, *rest: _copy(target, source, *rest), "PrivateUse1"
    )
    sys.modules[f"harness.kernels.{NAME}"] = cuda
    sys.modules[f"harness.kernels.{NAME}.attention"] = attention
    sys.modules[f"harness.kernels.{NAME}.normalisation"] = normalisation
    Kernel.launch = _launch
    device_transfer.allocate_pinned = lambda shape, dtype: torch.empty(shape, dtype=dtype)
    return torch.device(NAME, 0)
