"""Kernels under `torch.export`, whose files name operators but cannot define them.

So an exported call is one of two operators that always exist, and the kernel itself is its first argument. Their names
and schemas are part of the stored format.
"""

from __future__ import annotations

import functools
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tkdsl.frontend.dependencies import Dependencies
from tkdsl.ir.core import Function, Memory
from tkdsl.ir.dtypes import DType, Kind, float64, int64
from tkdsl.ir.ops import written_memory
from tkdsl.ir.sizes import symbols
from tkdsl.runtime.arguments import Formals
from tkdsl.runtime.backward_rules import Rule, as_tuple, for_present
from tkdsl.runtime.batched import batched, result_axes
from tkdsl.runtime.dispatch import Dispatcher
from tkdsl.runtime.loaded import Loaded, to_stored
from tkdsl.torch.aliases import aliased_as_traced, find_tensor_twins
from tkdsl.torch.autograd import call_with_gradients, is_tracked
from tkdsl.torch.gradients import refuse, rule_of
from tkdsl.torch.shapes import described, empty_results, specialised, variant_for

# Torch cannot functionalize an operator that both writes and returns a list. So the second one returns nothing, and
# `written` ends with a tensor to copy each result into.
_ARGUMENTS = "str program, Tensor[] tensors, SymInt[] integers, Scalar[]? floats"
_library = torch.library.Library("tkdsl", "FRAGMENT")
_library.define(f"program({_ARGUMENTS}) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag])
_library.define(f"mutating_program({_ARGUMENTS}, Tensor(a!)[] written) -> ()", tags=[torch.Tag.pt2_compliant_tag])


def call_stored(kernel: Dispatcher, args: Sequence[Any], constants: dict[str, Any]) -> Any:
    program, args = (kernel, args) if isinstance(kernel, _Program) else _stored(kernel, args, constants)
    variant, (*read, written) = variant_for(program, args, {}), program.packed(args)
    if written:
        results = empty_results(variant, args, like=written[0])
        torch.ops.tkdsl.mutating_program(program.text, *read, written + results)
    else:
        results = torch.ops.tkdsl.program(program.text, *read)
    return results[0] if variant.returns_one else tuple(results) or None


class _Exported(Dispatcher):
    """A kernel with variants of its own. Others assume too much of the `dynamic` axes, given by argument and axis."""

    def __init__(self, kernel: Dispatcher, dynamic: Sequence[tuple[int, int]]) -> None:
        super().__init__(kernel._names)
        self.__name__, self.kernel, self.dynamic = kernel.__name__, kernel, dynamic

    def _parse(self, formals: Formals, constants: Mapping[str, Any], dependencies: Dependencies) -> Function:
        for i, axis in self.dynamic:
            if array := formals.arguments[i].value:
                formals.assumptions.dynamic.update(symbols(array.shape[axis]))
        return self.kernel._parse(formals, constants, dependencies)


def _stored(kernel: Dispatcher, args: Sequence[Any], constants: dict[str, Any]) -> tuple[_Program, list[Any]]:
    """The kernel as a file would give it, and the arguments that it then takes."""
    shapes = [(i, item.shape) for i, item in enumerate(args) if torch.is_tensor(item)]
    dynamic = tuple((i, axis) for i, shape in shapes for axis, n in enumerate(shape) if isinstance(n, torch.SymInt))
    own = kernel._derived.setdefault(("exported", dynamic), _Exported(kernel, dynamic))
    variant = variant_for(own, args, constants)
    if twins := _by_first(find_tensor_twins(args, variant.written)):
        variant, _ = own._parsed(described(own, args), constants, None, twins)
    if (key := (variant, kernel._backward)) not in own._derived:
        program = own._derived[key] = _load(to_stored(variant, uuid.uuid4().hex if kernel._backward else None))
        if kernel._backward:
            program._backward = for_present(rule_of(kernel, constants, variant), variant)
    return own._derived[key], [args[i] for i in variant.sources]


def _by_first(twins: Mapping[int, int]) -> dict[int, int]:
    """Maps each argument to the first one that is the same view."""
    groups = [sorted([written, *(i for i in twins if twins[i] == written)]) for written in set(twins.values())]
    return {i: first for first, *others in groups for i in others}


class _Program(Loaded):
    """Its `_backward` is a `Rule`."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.parameters, changed = self.stored.function.parameters, written_memory(self.stored.function.body)
        self.written = [i for i, parameter in enumerate(self.parameters) if parameter in changed]
        if self.stored.backward:
            self._backward = _lost_rule(self.__name__)

    def packed(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """The operators' arguments. Torch cannot save an empty list of scalars."""
        tensors, integers, floats = list[Any](), list[Any](), list[Any]()
        for i, (parameter, item) in enumerate(zip(self.parameters, args)):
            if isinstance(parameter.type, Memory):
                if i not in self.written:
                    tensors.append(item)
            elif parameter.dtype.kind is Kind.COMPLEX:
                floats += float(item.real), float(item.imag)
            elif parameter.dtype.is_float:
                floats.append(item if isinstance(item, torch.SymFloat) else float(item))
            else:
                integers.append(item if isinstance(item, torch.SymInt) else _in_64_bits(specialised(item)))
        return tensors, integers, floats or None, [args[i] for i in self.written]

    def unpacked(self, tensors: Any, integers: Any, floats: Any, written: Any = ()) -> list[Any]:
        tensors, integers, floats, written = map(iter, (tensors, integers, floats or (), written))
        args = []
        for i, parameter in enumerate(self.parameters):
            if isinstance(parameter.type, Memory):
                args.append(next(written if i in self.written else tensors))
            elif parameter.dtype.kind is Kind.COMPLEX:
                args.append(complex(next(floats), next(floats)))
            else:
                args.append(_as_scalar(next(floats if parameter.dtype.is_float else integers), parameter.dtype))
        return args


def _in_64_bits(number: Any) -> int:
    return int(np.asarray(number).astype(np.int64))


def _as_scalar(number: Any, dtype: DType) -> Any:
    return number if dtype in (int64, float64) else np.asarray(specialised(number)).astype(dtype.dtype)[()]


@functools.cache
def _load(text: str) -> _Program:
    return _Program(text)


def _lost_rule(name: str) -> Rule:
    reason = (
        f"`{name}` has a registered backward, which is Python, and so was not saved with the exported program\n"
        "hint: train in the process that exports it, or leave the backward out so that the gradient is derived"
    )

    def rule(wanted: Sequence[int], args: Sequence[Any], outputs: Any, grads: Sequence[Any]) -> dict[int, Any]:
        return dict(zip(wanted, refuse(reason, next(x for x in grads if x is not None), [args[i] for i in wanted])))

    return rule


def _deliver(program: _Program, returned: Any, packed: Sequence[Any]) -> list[Any] | None:
    if not program.written:
        return list(as_tuple(returned))
    for out, result in zip(packed[-1][len(program.written) :], as_tuple(returned), strict=True):
        out.copy_(result)
    return None


def _run(text: str, *packed: Any) -> Any:
    program = _load(text)
    args = aliased_as_traced(program.unpacked(*packed), program.written, {})
    return _deliver(program, program._call(args, {}, beneath_torch=True), packed)


def _track(overload: Any, text: str, *packed: Any) -> Any:
    program = _load(text)
    if is_tracked(args := program.unpacked(*packed)):
        return _deliver(program, call_with_gradients(program, args, {}), packed)
    with torch._C._AutoDispatchBelowAutograd():
        return overload(text, *packed)


def _infer(text: str, *packed: Any) -> Any:
    program = _load(text)
    args = program.unpacked(*packed)
    variant = variant_for(program, args, {})
    return None if program.written else empty_results(variant, args)


def _map(info: Any, dims: Sequence[Any], text: str, *packed: Any) -> tuple[Any, Any]:
    program = _load(text)
    args, (_, of_tensors, _, _, *of_written) = program.unpacked(*packed), dims
    axes = program.unpacked(of_tensors, *packed[1:3], *of_written)
    mapped = batched(program, [axis if torch.is_tensor(item) else None for item, axis in zip(args, axes)])
    results = call_stored(mapped, args, {})
    if not program.written:
        return list(as_tuple(results)), result_axes(variant_for(mapped, args, {}))
    outs = [x if axis is None else x.movedim(axis, 0) for x, axis in zip(packed[-1], *of_written)]
    return _deliver(program, results, [outs]), None


for _name in ("program", "mutating_program"):
    _overload = getattr(torch.ops.tkdsl, _name).default
    _library.impl(_name, _run, "CompositeExplicitAutograd")
    _library.impl(_name, functools.partial(_track, _overload), "Autograd")
    _library._register_fake(_name, _infer)
    torch.library.register_vmap(_overload, _map, lib=_library)
