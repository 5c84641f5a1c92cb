"""What `torch.compile` reads in place of a kernel's call. Kernels and constants enter its graph as tokens."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch

from tkdsl.frontend.constants import freeze
from tkdsl.runtime.arguments import holds_lists
from tkdsl.runtime.kernel import by_token
from tkdsl.torch import lists
from tkdsl.torch.calls import call
from tkdsl.torch.guards import guard_constants
from tkdsl.torch.shapes import specialised

_PLAIN = (torch.Tensor, torch.dtype, int, float, str, type(None), torch.SymInt, torch.SymFloat, torch.SymBool)
_OPAQUE, _PARTIAL = "tkdsl constant #", "tkdsl partial"
_tokens: dict[Hashable, str] = {}
_constants: dict[str, Any] = {}


def trace_call(token: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    results = run_kernel(token, _packed(args), _packed(kwargs))
    given = [x for item in (*args, *kwargs.values()) for x in (item if isinstance(item, list | tuple) else [item])]
    arrays = [item for item in given if isinstance(item, torch.Tensor | np.ndarray)]
    if results is None or (arrays and isinstance(arrays[0], torch.Tensor)):
        return results
    return _in_numpy(results)


def _in_numpy(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return type(item)([_in_numpy(part) for part in item])
    return None if item is None else item.numpy()


def trace_on(token: str, *options: Any) -> Callable[..., Any]:
    bound = _token_on(token, *options)
    return lambda *args, **kwargs: trace_call(bound, args, kwargs)


@torch.compiler.assume_constant_result
def _token_on(token: str, backend: str, arch: str | None, schedule: Any, stage: str | None) -> str:
    bound: Any = by_token[token].on(backend, arch=arch, schedule=schedule, stage=stage)
    return str(bound._token)


def _packed(item: Any) -> Any:
    if type(item) is dict:
        return {name: _packed(part) for name, part in item.items()}
    if type(item) in (tuple, list):
        return type(item)([_packed(part) for part in item])
    if isinstance(item, functools.partial):
        return _PARTIAL, _packed(item.func), _packed(item.args), _packed(item.keywords)
    if isinstance(item, np.ndarray):
        return torch.from_numpy(item)
    return item if isinstance(item, _PLAIN) else _token_of(item, id(item))  # `id` makes torch guard the object


@torch.compiler.assume_constant_result
def _token_of(item: Any, identity: int) -> str:
    token = _tokens.setdefault(freeze(item), f"{_OPAQUE}{len(_tokens)}")
    _constants[token] = item
    return token


def _unpacked(item: Any) -> Any:
    if isinstance(item, dict):
        return {name: _unpacked(part) for name, part in item.items()}
    if isinstance(item, tuple) and item and isinstance(item[0], str) and item[0] == _PARTIAL:
        function, args, keywords = specialised(_unpacked(item[1:]))
        return functools.partial(function, *args, **keywords)
    if isinstance(item, tuple | list):
        return (tuple if isinstance(item, tuple) else list)(map(_unpacked, item))
    return _constants.get(item, item) if isinstance(item, str) else item


@torch.compiler.allow_in_graph
def run_kernel(token: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    kernel = by_token[token]
    positional, constants = kernel._bind(_unpacked(args), _unpacked(kwargs))
    if holds_lists(positional):
        return lists.call(kernel, positional, constants, is_guarded=bool(torch._dynamo.utils.get_current_node()))
    if torch._dynamo.utils.get_current_node():  # torch runs this again later, once or on every call
        guard_constants(kernel, positional, specialised(constants))
    return call(kernel, positional, constants)
