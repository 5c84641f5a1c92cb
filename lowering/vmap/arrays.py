"""Batching rules for the ops that only whole-array math has."""

from __future__ import annotations

from tkdsl.ir.core import Op, Tensor, Value
from tkdsl.ir.ops.concatenate import concatenate
from tkdsl.ir.sizes import Size
from tkdsl.lowering.passes.parallelism.batching import Batcher, CannotBatch


class ArrayBatcher(Batcher):
    """Batches over a whole axis. Fusion will tile the result, so matmuls are simply batched, and nothing is ragged."""

    def _capacity(self, old: Size) -> Size:
        if self.varies(size := self.mapped(old)):
            raise CannotBatch
        return size

    def _batch_dot(self, op: Op) -> Value:
        a, b, *addend = map(self._tile, op.operands)
        return self.dot(a, b, *addend, **op.attributes)

    def _batch_reshape(self, op: Op) -> Value:
        type = Tensor(op.result.dtype, self._shape(op.result.shape))
        return self.value("reshape", [self._tile(op.operands[0])], type)

    def _batch_concatenate(self, op: Op) -> Value:
        return concatenate(self, list(map(self._tile, op.operands)), op["axis"] + 1)

    def _batch_slice(self, op: Op) -> Value:
        """Of a window that lies at the same place in every row."""
        origin, extent = self.mapped(op["origin"]), self.mapped(op["extent"])
        return self.load(self._tile(op.operands[0]), (0, *origin), (self.rows, *extent))
