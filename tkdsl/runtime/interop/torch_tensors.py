"""What a call needs to know of torch, which is never imported here: a program that has tensors has done that."""

from __future__ import annotations

import builtins
import ctypes
import math
import mmap
import sys
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any

from tkdsl.backends.cuda.launch.array_libraries import is_torch

HUGE_PAGES_FROM = 4 << 20  # bytes, as in NumPy
_modules = sys.modules
_compiler: list[Any] = []  # `torch.compiler`, once it may be in use
_ORIGINALS: dict[tuple[Any, str], Any] = {(builtins, "max"): max, (builtins, "min"): min, (math, "pow"): math.pow}


def is_compiling() -> bool:
    """Whether `torch.compile` is reading this code, rather than Python running it."""
    return _has_compiler() and _compiler[0].is_dynamo_compiling()


def _has_compiler() -> bool:
    if not _compiler and "torch._dynamo" in _modules:
        _compiler.append(_modules["torch"].compiler)
    return bool(_compiler)


# This is all that `torch.compiler.assume_constant_result` does. Reading `sys.modules`, torch would see it change.
_has_compiler._dynamo_marked_constant = True  # type: ignore[attr-defined]


def has_own_dispatch(tensor: Any) -> bool:
    """Fake and distributed tensors do, for example."""
    return type(tensor).__torch_dispatch__ is not _modules["torch"].Tensor.__torch_dispatch__


@cache
def watcher() -> Callable[[], bool]:
    """Gives a test of whether a tracer, a dispatch mode or forward-mode autograd must see every operation."""
    torch = _modules["torch"]
    modes, is_tracing, forward = torch._C._len_torch_dispatch_stack, torch._C._is_tracing, torch.autograd.forward_ad
    return lambda: modes() or is_tracing() or forward._current_level >= 0


def need_operator(args: Sequence[Any]) -> bool:
    """Whether a call on `args` has to go through torch, instead of straight to their memory."""
    if not (tensors := list(filter(is_torch, args))):
        return False
    torch = _modules["torch"]
    return watcher()() or any(
        (tensor.requires_grad and torch.is_grad_enabled())
        or tensor.is_meta
        or has_own_dispatch(tensor)
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or torch._C._functorch.is_legacy_batchedtensor(tensor)
        for tensor in tensors
    )


def with_original_builtins(function: Callable[..., Any]) -> Callable[..., Any]:
    """While `torch.export` traces, it replaces a few of Python's functions with some that no kernel could call."""

    @wraps(function)
    def restoring(*args: Any, **kwargs: Any) -> Any:
        if builtins.max is _ORIGINALS[builtins, "max"]:
            return function(*args, **kwargs)
        replacements = {place: getattr(*place) for place in _ORIGINALS}
        try:
            _assign(_ORIGINALS)
            return function(*args, **kwargs)
        finally:
            _assign(replacements)

    return restoring


def _assign(attributes: dict[tuple[Any, str], Any]) -> None:
    for (module, name), item in attributes.items():
        setattr(module, name, item)


def mark_written(tensor: Any) -> None:
    """Tell autograd of a store, so that a backward pass which saved the old values fails instead of being wrong."""
    _modules["torch"].autograd.graph.increment_version(tensor)


def ask_for_huge_pages(address: int, nbytes: int) -> None:
    """NumPy does and torch does not, though touching fresh small pages takes longer than most kernels."""
    if sys.platform == "linux":
        skipped = -address % mmap.PAGESIZE
        _madvise()(address + skipped, nbytes - skipped, mmap.MADV_HUGEPAGE)


@cache
def _madvise() -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )
