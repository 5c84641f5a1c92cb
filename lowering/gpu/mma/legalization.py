"""Matmul legalization: rewrites each matmul into two-dimensional ones, in a dtype that the tensor cores support."""

from __future__ import annotations

from collections.abc import Sequence

from tkdsl.ir.builder import loop_body, new_axis
from tkdsl.ir.core import Function, Op, Range, Shape, Tensor, Value
from tkdsl.ir.dtypes import float16
from tkdsl.ir.ops import window_axes
from tkdsl.ir.ops.gather_scatter import gather
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size, at_most
from tkdsl.lowering.gpu.mma.partition import plan_of, suits_tensor_cores
from tkdsl.lowering.gpu.targets import Machine
from tkdsl.lowering.passes.accesses.slice_pushdown import push_slices
from tkdsl.lowering.passes.simplify import simplify


def legalize_matmuls(function: Function, machine: Machine) -> Function:
    """Runs at the array stage. Afterwards, each batch axis of a tensor-core matmul can have tiles of 1."""
    legalizer = _Legalizer(machine)
    function = legalizer.run(function)
    return simplify(_SliceTaker().run(push_slices(function)) if legalizer.sliced else function)


class _Legalizer(Rewriter):
    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self.machine = machine
        self.divisible: set[Size] = set()  # the tile sizes of this grid that may be 1
        self.sliced = False

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name == "grid":
            axes = [axis for inner in op.walk() for axis in inner.axes]
            matrices = (x.shape[-2:] for inner in op.walk() if inner.name == "dot" for x in inner.operands)
            free = (axis.tile_size for axis in axes if (axis.range.step or axis.range.multiple_of) == 1)
            self.divisible = set[Size](symbol.size for symbol in free if symbol).difference(*matrices)
        if op.name != "dot":
            return self.copy(op)
        a, b, *addend = (self[value] for value in op.operands)
        m, k, n = *a.shape[-2:], b.shape[-1]
        is_gemv = 1 in (m, n) and (not suits_tensor_cores(op) or at_most(m * n, self.machine.mma.column_step - 1))
        if k == 1 or (is_gemv and "ordered" not in op.attributes):
            matmul = self._multiply_and_sum(a, b, op)
        elif not suits_tensor_cores(op):
            return self.copy(op)
        else:
            if a.dtype.is_float8 and not self.machine.float8:
                a, b = self.cast(a, float16), self.cast(b, float16)
            whole = [i for i, size in enumerate(op.result.shape[:-2]) if size != 1 and size not in self.divisible]
            matmul = self._each_matrix(a, b, whole, op)
        return [self.elementwise("add", *addend, matmul) if addend else matmul]

    def _multiply_and_sum(self, a: Value, b: Value, op: Op) -> Value:
        *batch, m, n = range(a.rank)
        shape = (*a.shape, b.shape[-1])
        wide_a = self.arrange(self.cast(a, op.result.dtype), [*batch, m, n, None], shape)
        wide_b = self.arrange(self.cast(b, op.result.dtype), [*batch, None, m, n], shape)
        return self.reduce("sum", self.elementwise("mul", wide_a, wide_b), [n])

    def _each_matrix(self, a: Value, b: Value, whole: Sequence[int], op: Op) -> Value:
        """Loops over the batch axes that a tile holds `whole`."""
        if not whole:
            return self._matrix(a, b, op)
        self.sliced = True
        along, shape = whole[-1], (*a.shape[:-1], b.shape[-1])
        axis = new_axis(Range(0, shape[along]), "matrix")
        initial = self.full(shape, self.const(0, op.result.dtype))
        carried = Value(initial.type)

        def select(x: Value) -> Value:
            origin = [axis.position.size if i == along else 0 for i in range(x.rank)]
            return self.load(x, origin, [None if i == along else size for i, size in enumerate(x.shape)])

        with self.inside(loop_body([axis], [carried])) as body:
            one = self._each_matrix(select(a), select(b), whole[:-1], op)
            spread = self.arrange(one, [*range(along), None, *range(along, one.rank)], shape)
            here = self.elementwise("eq", _positions(self, shape, along), self.index(axis.position.size))
            self.add("yield", [self.elementwise("where", here, spread, carried)])
        return self.loop(axis, [initial], body).result

    def _matrix(self, a: Value, b: Value, op: Op) -> Value:
        """A GEMV's vector is broadcast to the narrowest MMA, which costs nothing beside reading the matrix."""
        thin = next((axis for axis, x in ((a.rank - 2, a), (a.rank - 1, b)) if x.shape[axis] == 1), None)
        others = [None if axis == thin else axis for axis in range(a.rank)]

        def widened(x: Value) -> Value:
            step = self.machine.mma.column_step
            return self.arrange(x, others, tuple(step if i is None else x.shape[i] for i in others))

        left, right = widened(a) if thin == a.rank - 2 else a, widened(b) if thin == a.rank - 1 else b
        matmul = self.dot(left, right, **op.attributes)
        if thin is None:
            return matmul
        return self.arrange(self.reduce("max", matmul, [thin]), [*range(thin), None, *range(thin, a.rank - 1)])


def _positions(builder: Rewriter, shape: Shape, axis: int) -> Value:
    return builder.arrange(builder.iota(0, shape[axis]), [0 if i == axis else None for i in range(len(shape))], shape)


class _SliceTaker(Rewriter):
    """Selects one matrix from a computed batch by a gather, since registers cannot be sliced."""

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name != "slice":
            return self.copy(op)
        shape, axes = self.mapped(op.result.shape), window_axes(op)
        starts = enumerate(self.mapped(op["origin"]))
        indices = [_positions(self, shape, axes.index(i)) if i in axes else self.index(start) for i, start in starts]
        return [gather(self, self[op.operands[0]], indices, shape)]


def drop_batch_axes(function: Function) -> Function:
    """Makes tensor-core matmuls two-dimensional, and has reductions take one axis at a time."""
    return _BatchAxisDropper().run(function)


class _BatchAxisDropper(Rewriter):
    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name == "reduce":
            value = self[op.operands[0]]
            for axis in reversed(op["axes"]):
                if value.shape[axis] == 1:
                    value = self.arrange(value, [i for i in range(value.rank) if i != axis])
                else:
                    type = Tensor(value.dtype, (*value.shape[:axis], *value.shape[axis + 1 :]))
                    value = self.value("reduce", [value], type, **op.attributes | {"axes": (axis,)})
            return [value]
        if op.name != "dot" or op.result.rank == 2 or not plan_of(op).uses_tensor_cores:
            return self.copy(op)
        rank = op.result.rank
        matmul = self.dot(*(self.arrange(self[value], [rank - 2, rank - 1]) for value in op.operands), **op.attributes)
        return [self.arrange(matmul, [None] * (rank - 2) + [0, 1])]
