"""A call with lists: reads its arguments, and finds or prepares the steps that run it."""

from __future__ import annotations

import operator
import sys
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tkdsl.backends.cuda.launch.array_libraries import is_torch
from tkdsl.backends.interface import View
from tkdsl.backends.interpreter.evaluator import Evaluator
from tkdsl.frontend.constants import freeze
from tkdsl.ir.layouts import VECTOR_BYTES
from tkdsl.language.values import same_kind
from tkdsl.runtime import hooks
from tkdsl.runtime.arguments import Scalar, describe
from tkdsl.runtime.backends import backend_setting
from tkdsl.runtime.call_key import call_key_of
from tkdsl.runtime.dispatch import MOST_FAST_PATHS
from tkdsl.runtime.interop import torch_tensors
from tkdsl.runtime.lists.overlaps import Spans
from tkdsl.runtime.lists.plans import Described, bind, is_list
from tkdsl.runtime.lists.steps import Arrays, Steps

if TYPE_CHECKING:
    from tkdsl.runtime.kernel import Kernel

_LAYOUT, _REQUIRES_GRAD = operator.attrgetter("dtype", "shape", "device"), operator.attrgetter("requires_grad")
_NUMBERS = (int, float, np.generic)


def call(kernel: Kernel, args: Sequence[Any], constants: dict[str, Any]) -> Any:
    key, words = read(args, constants)
    if found := find(kernel, key, args, words):
        return found.run(args, words)
    if torch_tensors.need_operator(leaves(args)):
        return hooks.call_lists_through_torch(kernel, args, constants)
    return call_on_memory(kernel, args, constants)


def call_on_memory(kernel: Kernel, args: Sequence[Any], constants: dict[str, Any]) -> Any:
    """Whatever torch may be tracking."""
    key, words = read(args, constants)
    if found := find(kernel, key, args, words):
        return found.run(args, words)
    given = described(kernel, args)  # It keeps the arrays that are only lent.
    words = words_of(given)
    prepared = Prepared(kernel, given, constants, words)
    if key is not None:
        fast_paths: dict[Hashable, Any] = kernel._fast_paths[kernel._backend is None and backend_setting(), "lists"]
        if len(fast_paths) >= MOST_FAST_PATHS:
            fast_paths.clear()
        fast_paths[key] = prepared
    return prepared.run(args, words)


def find(kernel: Kernel, key: Hashable, args: Sequence[Any], words: Sequence[Any]) -> Prepared | None:
    found: Any = kernel._fast_paths[kernel._backend is None and backend_setting(), "lists"].get(key)
    return found if found and found.suits(words) else None


def leaves(args: Sequence[Any]) -> list[Any]:
    return [leaf for item in args for leaf in (item if is_list(item) else [item])]


def described(kernel: Kernel, args: Sequence[Any], describe: Any = describe) -> Described:
    return [
        same_kind(item, [describe(x, f"{name}[{i}]") for i, x in enumerate(item)])
        if is_list(item)
        else describe(item, name)
        for item, name in zip(args, kernel._names)
    ]


def leaf_names(kernel: Kernel, args: Sequence[Any]) -> list[str]:
    return leaves(described(kernel, args, lambda _, name: name))


def words_of(given: Described) -> list[Any]:
    return [np.array([*map(_word, item)], np.uint64) if is_list(item) else _word(item) for item in given]


def _word(item: Any) -> int:
    return item.pointer if isinstance(item, View) else item.word if item else 0


def read(args: Sequence[Any], constants: dict[str, Any]) -> tuple[Hashable, list[Any]]:
    """As `call_key_of`, with a vector of words for each list. The key leaves out numbers, such as the step's."""
    key: list[Any] = [freeze(constants) if constants else None]
    words: list[Any] = []
    for item in args:
        members = item if is_list(item) else (item,)
        facts, own = _read_tensors(members) or call_key_of(members, {})
        numbers = all(isinstance(member, _NUMBERS) for member in members)
        if facts is None or (numbers and any(type(x) is int and not -(1 << 63) <= x < 1 << 63 for x in members)):
            return None, words
        column = np.array(own, np.uint64)
        key += type(item), tuple(map(type, members)) if numbers else (facts, (column % VECTOR_BYTES).tobytes())
        words.append(column if is_list(item) else own[0])
    return tuple(key), words


def _read_tensors(members: Sequence[Any]) -> tuple[Hashable, list[int]] | None:
    """A quicker `call_key_of`, for plain tensors that it would accept: no line of Python runs for each."""
    torch = sys.modules.get("torch")
    if not (torch and members and {*map(type, members)} <= {torch.Tensor, torch.nn.Parameter}):
        return None
    tensor = torch.Tensor
    is_tracked = torch.is_grad_enabled() and any(map(_REQUIRES_GRAD, members))
    if is_tracked or any(map(tensor.is_neg, members)) or any(map(tensor.is_conj, members)):
        return None
    try:
        facts = *map(_LAYOUT, members), *map(tensor.stride, members)
        addresses = list(map(tensor.data_ptr, members))
    except RuntimeError:  # One is sparse or nested, or has no memory.
        return None
    return (facts, addresses) if all(addresses) else None


class Prepared:
    """For the calls with one key. Addresses, numbers and the kernel's globals are all that remain to be checked."""

    def __init__(self, kernel: Kernel, given: Described, constants: dict[str, Any], words: Sequence[Any]) -> None:
        backend = kernel._backend_for(leaves(given), None, leaf_names(kernel, given))
        self.binding = bind(kernel, given, constants)
        plan = self.plan = self.binding.plan
        self.spans = Spans(self.binding, given, kernel._names)
        self.overlaps, entangled = self.spans.overlaps(words), self.spans.entangled(given, words)
        self.steps = Steps(kernel, self.binding, given, backend, entangled)
        for group in (group for step in self.steps.steps for group in step.groups):
            group.calls = []  # which would keep the arrays alive
        decisive = [plan.places[value] for value in self.steps.decisive if value in plan.places]
        self.decisive = {i: words[i] for i, _ in decisive if any(isinstance(x, Scalar) for x in leaves([given[i]]))}
        self.shared_numbers = plan.numbers(plan.shared, given)
        with_torch = any(isinstance(item, View) and is_torch(item.owner) for item in leaves(given))
        self.is_watched = torch_tensors.watcher() if with_torch else None
        self.written_tensors = [x for x in self.spans.written if is_torch(x.of(given).owner)]

    def suits(self, words: Sequence[Any]) -> bool:
        return (
            not (self.is_watched and self.is_watched())
            and self.plan.dependencies.unchanged()
            and all(np.array_equal(words[i], word) for i, word in self.decisive.items())
            and self.spans.overlaps(words) == self.overlaps
        )

    def run(self, args: Sequence[Any], words: Sequence[Any]) -> Any:
        plan = self.plan
        if plan.shared.checks.ops:
            scalars = (x for x in plan.shared.numbers if x in plan.places)
            numbers = {x: x.dtype.dtype.type(plan.places[x].of(args)) for x in scalars}
            Evaluator(self.shared_numbers | numbers).run(plan.shared.checks)
        try:
            return self.steps.run(Arrays(self.binding, args, words))
        finally:
            if self.written_tensors:
                torch_tensors.mark_written([place.of(args) for place in self.written_tensors])
