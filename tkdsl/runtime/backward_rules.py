"""Calls the backward that a user has registered, on the arrays of any framework."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tkdsl.errors import ArgumentError
from tkdsl.runtime.dispatch import Dispatcher
from tkdsl.runtime.variants import Variant

# From the positions that are wanted, the arguments, the results and their gradients, to the gradients that it gives.
Rule = Callable[[Sequence[int], Sequence[Any], Sequence[Any], Sequence[Any]], dict[int, Any]]


def as_tuple(returned: Any) -> tuple[Any, ...]:
    if returned is None:
        return ()
    return tuple(returned) if isinstance(returned, tuple | list) else (returned,)


def supplied_rule(kernel: Dispatcher, constants: Mapping[str, Any], variant: Variant, array_type: type) -> Rule:
    backward, names = kernel._backward, kernel._names
    assert backward is not None
    accepted = inspect.signature(backward).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
    named = {name: value for name, value in constants.items() if takes_all or name in accepted}

    def fault(problem: str, hint: str) -> ArgumentError:
        return ArgumentError(f"the backward of `{kernel.__name__}` {problem}", variant.function.location, hint)

    def rule(wanted: Sequence[int], args: Sequence[Any], outputs: Sequence[Any], grads: Sequence[Any]) -> Any:
        pair = (x[0] if variant.returns_one else tuple(x) for x in (grads, outputs))
        given = as_tuple(backward(*pair, *args, **named))
        if not max(wanted) < len(given) <= len(args):
            hint = f"return an array or None for each of {', '.join(names)}"
            raise fault(f"gave {len(given)} gradients for {len(args)} arguments", hint)
        found: dict[int, Any] = {i: given[i] for i in wanted if given[i] is not None}
        for i, gradient in found.items():
            if not isinstance(gradient, array_type) or found[i].shape != args[i].shape:
                shown = list(found[i].shape) if isinstance(gradient, array_type) else f"a `{type(gradient).__name__}`"
                hint = "a gradient is an array of its argument's library, with its argument's shape"
                raise fault(f"gave {shown} for `{names[i]}`, which is {list(args[i].shape)}", hint)
        return found

    return rule


def for_present(rule: Rule, variant: Variant) -> Rule:
    """The rule for the variant's function, which takes only the arguments that are not None."""
    sources, count = variant.sources, len(variant.formals.arguments)

    def of_present(wanted: Sequence[int], args: Sequence[Any], outputs: Sequence[Any], grads: Sequence[Any]) -> Any:
        present = dict(zip(sources, args))
        given = [present.get(i) for i in range(count)]
        return {sources.index(i): x for i, x in rule([sources[i] for i in wanted], given, outputs, grads).items()}

    return of_present


def batched_rule(rule: Rule, axes: Sequence[int | None], vmap: Any, moveaxis: Any) -> Rule:
    """The rule for a `Batched` program, by a framework's own functions. A shared argument gets the items' sum."""

    def batched(wanted: Sequence[int], args: Sequence[Any], outputs: Sequence[Any], grads: Sequence[Any]) -> Any:
        def of_item(own: dict[int, Any], outputs: Sequence[Any], given: dict[int, Any]) -> dict[int, Any]:
            items = [own.get(i, item) for i, item in enumerate(args)]
            return rule(wanted, items, outputs, [given.get(i) for i in range(len(grads))])

        own = {i: moveaxis(args[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}
        found = vmap(of_item)(own, tuple(outputs), {i: grad for i, grad in enumerate(grads) if grad is not None})
        return {i: each.sum(0) if axes[i] is None else moveaxis(each, 0, axes[i]) for i, each in found.items()}

    return batched
