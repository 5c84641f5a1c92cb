"""Asks eager torch what it does with an op's arguments, by running the op on small tensors of zeros.

Fake tensors and decompositions skip many of eager's checks, such as those of dtypes and of scalars that do not fit,
and they do not always lay results out as eager does. Asking keeps those rules in torch, where they belong.
"""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import no_python_dispatcher
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tkdsl.torch.backend.sizes import hint_of, memory_order
from tkdsl.torch.shapes import SYMBOLIC

_SHAPE_ARGUMENTS = ("size", "normalized_shape", "input_sizes")
_DIVISIONS = {getattr(torch.ops.aten, name) for name in ("div", "floor_divide", "remainder", "fmod")}  # these get ones
_LIMITS = {int: (-(2**63), 2**63 - 1), float: (-sys.float_info.max, sys.float_info.max)}


class Result(NamedTuple):
    dtype: Any
    order: list[int]  # of its axes in memory, outermost first


_answers: dict[str, list[Result | None] | None] = {}


def eager_results(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Result | None] | None:
    """What eager gives for these fake arguments. None if it raises, or would for some value of a run-time scalar."""
    named = {parameter.name: item for parameter, item in zip(op._schema.arguments, args)} | dict(kwargs)
    scalars = [p.name for p in op._schema.arguments if "number" in str(p.type) and type(named.get(p.name)) in SYMBOLIC]
    for ends in zip(*(_extremes(named[name]) for name in scalars)):
        if _ask(op, named | dict(zip(scalars, ends))) is None:
            return None
    return _ask(op, named)


def accepts_call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """The same question of one of torch's Python functions, which has no schema."""
    return _ask(functools.partial(_call, function), {"args": tuple(args), "kwargs": dict(kwargs)}) is not None


def at_hand(device: Any) -> Any:
    """A graph may be traced for a GPU that is not there. Then the host answers for it."""
    return device if device.type != "cuda" or torch.cuda.is_available() else torch.device("cpu")


def _call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return function(*args, **kwargs)


def _extremes(number: Any) -> list[Any]:
    if (kind := SYMBOLIC[type(number)]) is bool:
        return [False, True]
    bounds, (low, high) = number.node.shape_env.bound_sympy(number.node.expr), _LIMITS[kind]
    return [kind(bounds.lower) if bounds.lower > low else low, kind(bounds.upper) if bounds.upper < high else high]


def _ask(op: Any, named: Mapping[str, Any]) -> list[Result | None] | None:
    """Small sizes may not suit the op's other arguments, such as a pooling window. Then the real ones decide."""
    named = tree_map(hint_of, named)
    shapes = [x.shape for x in tree_leaves(named) if isinstance(x, torch.Tensor)]
    shapes += _shape_arguments(named).values()
    sizes = sorted({hint_of(size) for shape in shapes for size in shape} - {0, 1})
    smaller = {size: min(size, 2 * i + 4) for i, size in enumerate(sizes)}  # Half of one still shows its stride.
    return _run(op, named, smaller) or _run(op, named, {})


def _shape_arguments(named: Mapping[str, Any]) -> dict[str, Any]:
    return {name: named[name] for name in _SHAPE_ARGUMENTS if isinstance(named.get(name), Sequence)}


def _run(op: Any, named: Mapping[str, Any], smaller: Mapping[int, int]) -> list[Result | None] | None:
    named = tree_map_only(torch.Tensor, lambda x: _Zeros(x, smaller), named)
    shapes = {name: [smaller.get(size, size) for size in shape] for name, shape in _shape_arguments(named).items()}
    named = tree_map_only(torch.device, at_hand, {**named, **shapes})
    if (question := repr((op, named, torch.get_default_dtype()))) not in _answers:
        fill = int(getattr(op, "overloadpacket", None) in _DIVISIONS)
        with (
            _disable_current_modes(),
            no_python_dispatcher(),
            torch._C._DisableAutocast(),
            warnings.catch_warnings(action="ignore"),
        ):
            try:
                results = op(**tree_map_only(_Zeros, lambda x: x.make(fill), named))
            except (RuntimeError, TypeError, ValueError, IndexError, OverflowError):
                _answers[question] = None
            else:
                _answers[question] = [
                    None if x is None else Result(x.dtype, memory_order(x)) for x in tree_leaves(results)
                ]
    return _answers[question]


class _Zeros:
    """A tensor like `model` with smaller sizes. Its axes keep their order in memory, and any gaps and broadcasts."""

    def __init__(self, model: Any, smaller: Mapping[int, int]) -> None:
        sizes, strides = list(map(hint_of, model.shape)), list(map(hint_of, model.stride()))
        self.dtype, self.device = model.dtype, model.device
        self.shape, self.strides = [smaller.get(size, size) for size in sizes], [0] * len(sizes)
        self.extent = dense = 1
        for axis in (axis for axis in reversed(memory_order(model)) if strides[axis]):
            self.strides[axis] = self.extent if strides[axis] == dense or sizes[axis] == 1 else 2 * self.extent
            if sizes[axis] > 1:
                self.extent, dense = self.strides[axis] * self.shape[axis], strides[axis] * sizes[axis]

    def __repr__(self) -> str:
        return repr(vars(self))

    def make(self, fill: int) -> Any:
        elements = torch.full((self.extent,), fill, dtype=self.dtype, device=at_hand(self.device))
        return elements.as_strided(self.shape, self.strides)
