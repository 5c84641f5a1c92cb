"""What a kernel's IR says of a call on tensors that may have no memory, and whose sizes may be symbolic."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tkdsl.backends.interface import View
from tkdsl.ir import sizes
from tkdsl.runtime.arguments import Given, describe
from tkdsl.runtime.dispatch import Dispatcher
from tkdsl.runtime.interop.elements import supported_dtype
from tkdsl.runtime.variants import Variant

UNKNOWN_SIZE = 64  # stands for one that depends on data
SYMBOLIC = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_RELATIONS = {"==": operator.eq, "<=": operator.le}


def specialised(item: Any) -> Any:
    """Constants with each symbolic number replaced by its value, which torch then guards."""
    if type(item) is dict:
        return {name: specialised(part) for name, part in item.items()}
    if type(item) in (tuple, list):
        return type(item)(map(specialised, item))
    return SYMBOLIC[type(item)](item) if type(item) in SYMBOLIC else item


def _hint(number: Any) -> Any:
    if (kind := SYMBOLIC.get(type(number))) is None:
        return number
    return kind(UNKNOWN_SIZE if number.node.hint is None else number.node.hint)


def describe_tensor(item: Any, name: str) -> Given:
    if isinstance(item, torch.Tensor):
        return View(None, 0, supported_dtype(item.dtype, name), tuple(map(_hint, item.shape)), ())
    return describe(_hint(item), name)


def described(kernel: Dispatcher, args: Sequence[Any]) -> list[Given]:
    return list(map(describe_tensor, args, kernel._names))


def preview(kernel: Dispatcher, given: Sequence[Given], constants: dict[str, Any]) -> Variant:
    """A constant such as `scale.item()` is read from the real tensor, unseen by whatever is tracing."""
    if not torch._C._len_torch_dispatch_stack():
        return kernel._preview(given, constants)[0]
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return kernel._preview(given, constants)[0]


def variant_for(kernel: Dispatcher, args: Sequence[Any], constants: dict[str, Any]) -> Variant:
    """The kernel as parsed for this call. What that assumes of symbolic sizes, torch now assumes too."""
    variant = preview(kernel, described(kernel, args), constants)
    values = _values(variant, args)
    if any(type(value) in SYMBOLIC for value in values.values()):
        numbers = {symbol: value for symbol, value in values.items() if type(value) is int}
        for left, relation, right in variant.formals.assumptions.guards:
            # Torch puts no limit on a length, so it would take a mere guard against overflow for a constraint.
            if relation == "==" or not sizes.at_most(sizes.substitute(left - right, numbers), 0):
                torch._check(_RELATIONS[relation](_evaluate(left, values), _evaluate(right, values)))
    return variant


def empty_results(variant: Variant, args: Sequence[Any], like: Any = None) -> list[torch.Tensor]:
    results, values = variant.function.body.yielded, _values(variant, args)
    if any(symbol not in values for result in results for size in result.shape for symbol in sizes.symbols(size)):
        values = variant.with_computed_scalars(specialised(values))  # No formula of torch's symbols gives such a size.
    like = next((item for item in (like, *args) if isinstance(item, torch.Tensor)), None)
    empty = functools.partial(torch.empty, device="cpu") if like is None else like.new_empty
    return [
        empty([_evaluate(size, values) for size in result.shape], dtype=getattr(torch, result.dtype.name))
        for result in results
    ]


def _values(variant: Variant, args: Sequence[Any]) -> dict[Any, Any]:
    """Each size and scalar, as torch has it."""
    values: dict[Any, Any] = {}
    for argument, item in zip(variant.formals.arguments, args):
        if argument.value and isinstance(item, torch.Tensor):
            values.update(zip(map(sizes.as_symbol, argument.value.shape), item.shape))
        elif argument.value:
            values[argument.value] = item
    return values


def _evaluate(size: sizes.Size, values: Mapping[Any, Any]) -> Any:
    total: Any = sizes.constant(size)
    for atom, k in sizes.terms(size):
        if isinstance(atom, sizes.Symbol):
            total += k * (values[atom] if isinstance(values[atom], torch.SymInt) else int(values[atom]))
        else:
            parts = [_evaluate(part, values) for part in atom.arguments]
            total += k * functools.reduce(_OPERATORS[atom.operator], parts)
    return total


_OPERATORS = {"min": torch.sym_min, "mul": operator.mul, "div": lambda a, b: a // b if b != 0 else 0}
