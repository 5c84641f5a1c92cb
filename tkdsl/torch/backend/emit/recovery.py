"""What happens when a stage's call fails: a check raises as in eager, and torch runs sizes that did not compile."""

from __future__ import annotations

import logging
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tkdsl.errors import ArgumentError, BoundsError
from tkdsl.runtime.graphs.graph import Declined
from tkdsl.torch.backend.emit.kernels import KernelCall
from tkdsl.torch.backend.partition.dataflow import Dataflow
from tkdsl.torch.backend.sizes import (
    Node,
    evaluate,
    formula_of,
    is_tensor,
    shape_of,
    spell,
    spell_all,
    strides_of,
    value_of,
)

_log = logging.getLogger("tkdsl.torch")


class BadIndex(IndexError, RuntimeError):
    """Some of eager's ops raise the one, and some the other."""


def _as_in_eager(error: Exception) -> Exception:
    """A check in one of the user's kernels raises as it does without `torch.compile`."""
    if "<tkdsl segment" not in str(error):
        return error
    if isinstance(error, BoundsError):
        return BadIndex(error.message)
    return RuntimeError(error.message) if isinstance(error, ArgumentError) else error


def conformed(x: Any, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Any:
    """The tensor, laid out as it was when it was traced. Torch's fake ops do not always predict that."""
    if x.shape != shape or x.dtype is not dtype:
        raise RuntimeError(f"torch traced a tensor of {dtype} with shape {shape}, but gave {x.dtype} with {x.shape}")
    x = x.resolve_neg() if x.is_neg() else x
    if x.stride() == strides or all(n < 2 or a == b for n, a, b in zip(shape, x.stride(), strides)):
        return x
    copy = torch.empty_strided(shape, strides, dtype=dtype, device=x.device)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    copy[distinct] = x[distinct]
    return copy


class Recovery:
    def __init__(
        self,
        flow: Dataflow,
        calls: Sequence[KernelCall],
        numbers: Mapping[Node, str],
        inputs: Sequence[Node],
        outputs: Sequence[Node],
    ) -> None:
        self.flow, self.numbers, self.inputs, self.outputs = flow, numbers, inputs, outputs
        self.ops = sorted((node for call in calls for node in call.segment), key=flow.position.__getitem__)
        self.calls = calls

    def __call__(self, error: Exception, numbers: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        if not isinstance(error, Declined):
            raise _as_in_eager(error) from None
        if not self.calls[0].record.failure:
            _log.warning("leaving a call to torch: %s", error)
            for call in self.calls:
                call.record.failure = str(error)
        run = _Run(self.flow, dict(zip(self.numbers.values(), numbers)), dict(zip(self.numbers, numbers)))
        for root, tensor in zip(self.inputs, inputs):
            run.values[root] = run.as_traced(root, tensor)
        with torch.no_grad(), torch._C._DisableAutocast():
            for node in self.ops:
                run.compute(node)
            for root, tensor in zip(self.outputs, outputs):
                run.as_traced(root, tensor).copy_(run.values[root])


class _Run:
    def __init__(self, flow: Dataflow, named: dict[str, Any], values: dict[Node, Any]) -> None:
        self.flow, self.named, self.values = flow, named, values

    def _evaluate(self, formula: str) -> Any:
        return evaluate(formula, tuple(self.named), *self.named.values())

    def _layout(self, node: Node) -> list[tuple[int, ...]]:
        return [self._evaluate(spell_all(sizes)) for sizes in (shape_of(node), strides_of(node))]

    def as_traced(self, root: Node, holder: Any) -> Any:
        return holder.as_strided(*self._layout(root))

    def value(self, node: Node) -> Any:
        """Views, numbers and what is made from nothing are computed on demand."""
        flow = self.flow
        if node in self.values:
            return self.values[node]
        if node in flow.writes:
            return self.values[flow.writes[node]]
        if isinstance(value_of(node), torch.SymInt):
            return self._evaluate(spell(formula_of(node)))
        if node.op == "get_attr":
            return operator.attrgetter(node.target)(node.graph.owning_module)
        if is_tensor(node) and flow.memory(node)[0] not in self.values and node not in flow.made_up:
            model = value_of(node)  # The op takes only its shape and dtype, as `zeros_like` does.
            return torch.empty_strided(*self._layout(node), dtype=model.dtype, device=model.device)
        return self.compute(node)

    def compute(self, node: Node) -> Any:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), self.value)
        result = node.target(*args, **kwargs)
        if node in self.flow.writes:
            result = self.values[self.flow.writes[node]].copy_(result)
        elif is_tensor(node) and node not in self.flow.views:
            shape, strides = self._layout(node)
            result = conformed(result, shape, strides, result.dtype)
        self.values[node] = result
        return result
