"""Checks of a plugin's tensors that share one synchronisation with the device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from harness.errors import PluginError

type Check = tuple[Tensor, Callable[[], str]]

_pending: ContextVar[list[Check] | None] = ContextVar("pending_checks", default=None)


@contextmanager
def defer_checks() -> Iterator[None]:
    """Postpone the checks of GPU tensors until `flush_checks`, or the end of the block."""
    token = _pending.set([])
    try:
        yield
    finally:  # Also after an exception, of which a failed check may be the cause.
        try:
            flush_checks()
        finally:
            _pending.reset(token)


def is_deferred(tensor: Tensor) -> bool:
    """Return whether its checks are postponed, so that the kernels may get an invalid `tensor`."""
    return not tensor.is_cpu and _pending.get() is not None


def check_tensor(is_valid: Tensor, describe_failure: Callable[[], str]) -> None:
    """Raise PluginError unless the boolean scalar `is_valid` is true."""
    if not is_valid.is_cpu and (pending := _pending.get()) is not None:
        pending.append((is_valid, describe_failure))
    elif not is_valid:
        raise PluginError(describe_failure())


def flush_checks() -> None:
    """Raise the first failure of the postponed checks."""
    if not (pending := _pending.get()):
        return
    flags, descriptions = zip(*pending, strict=True)
    pending.clear()
    for is_valid, describe_failure in zip(torch.stack(flags).tolist(), descriptions, strict=True):
        if not is_valid:
            raise PluginError(describe_failure())
