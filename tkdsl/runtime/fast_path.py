"""The fast path for a call whose dtypes, sizes, strides and constants have been seen before.

Everything that the full path checked about such a call still holds, except for what depends on addresses, on
floating-point arguments and on the globals that the kernel reads. The fast path checks just those.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tkdsl.backends.cuda.launch.array_libraries import is_torch
from tkdsl.backends.interface import Replay, View
from tkdsl.runtime.arguments import Given, Scalar
from tkdsl.runtime.interop import torch_tensors
from tkdsl.runtime.interop.arrays import allocator
from tkdsl.runtime.variants import Variant

DECLINED = object()


class FastPath:
    """`words` are those of `call_key_of`, for the positional arguments. The others are scalars or None."""

    def __init__(self, variant: Variant, replay: Replay, words: Sequence[int], given: Sequence[Given]) -> None:
        self.is_current, self.run, self.single = variant.dependencies.unchanged, replay.run, variant.returns_one
        views = {i: item for i, item in enumerate(given) if isinstance(item, View)}
        self.absent = [i for i in reversed(range(len(words))) if given[i] is None]
        self.defaults = [item.word for item in given[len(words) :] if isinstance(item, Scalar)]
        scalars = [(i, word) for i, word in enumerate(words) if isinstance(given[i], Scalar)]
        self.checked = scalars if scalars and variant.hinges_on_floats else []
        self.must_not_overlap = [
            (a, *views[a].span(), b, *views[b].span()) for a in variant.written for b in views if a != b
        ]
        self.written_tensors = [i for i in variant.written if is_torch(views[i].owner)]
        self.is_watched = torch_tensors.watcher() if any(is_torch(view.owner) for view in views.values()) else None
        self.model = min(views, default=None)
        model = None if self.model is None else views[self.model]
        results = [(shape, dtype) for (shape, _), dtype in zip(replay.results, variant.result_dtypes)]
        self.allocators = [allocator(model, *array) for array in (*results, *replay.temporaries)]
        self.results = len(replay.results)

    def take(self, args: Sequence[Any], words: list[int]) -> Any:
        """What the kernel returns, or `DECLINED`, with nothing done."""
        for i, word in self.checked:
            if words[i] != word:
                return DECLINED
        for a, a_low, a_high, b, b_low, b_high in self.must_not_overlap:
            if words[a] + a_low < words[b] + b_high and words[b] + b_low < words[a] + a_high:
                return DECLINED
        if (self.is_watched and self.is_watched()) or not self.is_current():
            return DECLINED
        for i in self.absent:
            del words[i]
        words += self.defaults
        model, arrays = None if self.model is None else args[self.model], []
        for allocate in self.allocators:
            array, address = allocate(model)
            arrays.append(array)
            words.append(address)
        self.run(words)
        for i in self.written_tensors:
            torch_tensors.mark_written(args[i])
        return arrays[0] if self.single else tuple(arrays[: self.results]) or None
