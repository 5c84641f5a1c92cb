"""Tapes, which keep values for the backward pass, and the replay of a loop's body from them.

A body is *replayed* just before it is reversed. The replay computes the same values, but has no effects: its stores are
only there to be differentiated. A load of something that is overwritten later reads a tape instead.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from tkdsl.errors import CompileError, Location
from tkdsl.ir.analysis.dependence import backward_slice, direct_inputs, forward_slice, operands_of
from tkdsl.ir.builder import Builder, new_axis
from tkdsl.ir.core import Block, Function, LoopAxis, Memory, Op, Range, Shape, Tensor, Value
from tkdsl.ir.dtypes import DType, bfloat16, float16, float32, widened
from tkdsl.ir.ops import ENDLESS, OPS, Effect, written_memory
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size, ceil_divide, minimum
from tkdsl.lowering.autodiff.loops.overlap import accesses_in, may_follow
from tkdsl.lowering.autodiff.primal import REMEDY, NotDifferentiable
from tkdsl.lowering.fusion.buffers import Scratch, Window
from tkdsl.lowering.passes.dce import remove_dead_code
from tkdsl.lowering.rewriting import expand_ops

# Attributes that exist only while a function is differentiated.
REPLAYED = "replayed"  # an access in a replay
TAPE = "tape"  # an op whose result replays load instead; it holds the fields of the `Window` that keeps it
HIDES = "hides"  # a `stop_gradient` that is no part of the program
OVERWRITES = "overwrites"  # a store that may replace something which has a gradient
STATES = "states"  # how a loop gets its states back: "taped", "at hand", "recomputed", or "passive" if not at all

_LINEAR = ("add", "sub", "mul", "arrange")


class Tapes(Scratch):
    """All the memory that the backward function adds. A tape that nothing reads is dropped, so it needs no bound."""

    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self._unbounded: dict[Value, NotDifferentiable] = {}

    def tape(self, value: Value, axes: Sequence[LoopAxis], location: Location | None) -> Window:
        """A place for `value` in each iteration along `axes`."""
        window = self._bounded(value.name or "tape", value.dtype, value.shape, location, axes)
        if allocation := window.memory.producer:
            allocation.attributes["is_tape"] = True
        return window

    def keep(self, op: Op, axes: Sequence[LoopAxis], dtype: DType | None = None) -> None:
        """Tapes the result of `op`, so that replays load it instead."""
        kept = Value(Tensor(dtype or op.result.dtype, op.result.shape), op.result.name)
        window = self.tape(kept, axes, op.location)
        op.attributes[TAPE] = window.memory, window.origin, window.along

    def keep_states(self, loop: Op, axes: Sequence[LoopAxis]) -> None:
        """Passes each state through an op that tapes it. That is a cast, since builders see through an `arrange`."""
        dtypes = [taped_dtype(loop, carried) for carried in loop.carried]
        for carried, dtype in zip(loop.carried, dtypes):
            entering = loop.body.arguments[loop.body.arguments.index(carried)] = Value(carried.type, carried.name)
            loop.body.ops.insert(0, identity := Op("cast", [entering], {}, [carried], location=loop.location))
            self.keep(identity, axes, dtype)

    def array(self, name: str, dtype: DType, shape: Shape, location: Location | None) -> Value:
        return self._bounded(name, dtype, shape, location, ()).memory

    def _bounded(
        self, name: str, dtype: DType, shape: Shape, location: Location | None, axes: Sequence[LoopAxis]
    ) -> Window:
        try:
            if all(axis.range.stop != ENDLESS for axis in axes):
                return self.allocate(name, dtype, shape, location, axes)
        except CompileError:
            pass
        memory = Value(Memory(dtype, shape), name)
        message = (
            "cannot derive this gradient: it has to keep this array, and nothing known at the launch bounds how much"
        )
        hint = f"bound the loop or the length with `min(n, most)`, carry the value in a variable, or {REMEDY}"
        self._unbounded[memory] = NotDifferentiable(message, location, hint)
        return Window.whole(memory)

    def note_overwritten(self, body: Block, active: Collection[Value]) -> None:
        """Gives a `TAPE` to each load that a replay cannot simply repeat, and marks the stores that `OVERWRITES`."""
        for accesses in accesses_in(body.ops, written_memory(body)).values():
            writes = [access for access in accesses if access.writes]
            for access in (access for access in accesses if access.within):
                op = access.op
                if access.writes:
                    earlier = (write for write in writes if write.op.operands[1] in active)
                    if not op.attributes.get("combine") and any(may_follow(write, access) for write in earlier):
                        op.attributes[OVERWRITES] = True
                elif any(may_follow(access, write) for write in writes):
                    self.keep(op, access.axes)

    def finish(self, body: Block) -> None:
        """Gives replays their meaning, and drops all that the results do not need."""
        expand_ops(body, _resolved)
        remove_dead_stores(body)
        for op in body.walk():
            if error := next(filter(None, map(self._unbounded.get, op.operands)), None):
                raise error


def _resolved(op: Op) -> list[Op]:
    is_replayed, tape, *_ = (op.attributes.pop(name, None) for name in (REPLAYED, TAPE, OVERWRITES, STATES))
    if op.attributes.pop(HIDES, False):
        op.name = "cast"
    if not tape:
        widening = op.operands[0].made_by("cast") if op.name == "cast" else None
        if (
            widening
            and (source := widening.operands[0]).dtype is op.result.dtype
            and widening.result.dtype is widened(source.dtype)
        ):
            return [
                Op("cast", [source], {}, [op.result], location=op.location)
            ]  # A matmul can then take the tape as it is.
        return [] if is_replayed else [op]
    window = Window(*tape)
    kept = Value(Tensor(window.memory.dtype, op.result.shape), op.result.name)
    if is_replayed:
        return [window.load(kept, op.location), Op("cast", [kept], {}, [op.result], location=op.location)]
    return [op, Op("cast", [op.result], {}, [kept], location=op.location), window.store(kept, op.location)]


def placeholder(builder: Builder, like: Value) -> Value:
    """Hides `like` from every analysis and from this derivative, but not from a second one."""
    return builder.value("stop_gradient", [like], like.type, **{HIDES: True})


def moved(window: Window, rewriter: Rewriter) -> Window:
    return replace(window, origin=rewriter.mapped(window.origin))


def taped_dtype(loop: Op, state: Value) -> DType:
    """A state is taped in 16 bits if the loop only scales it, adds to it, and rounds it to those for any other use."""
    linear = forward_slice([state], loop.body.ops, lambda op: op.name in _LINEAR, operands_of)
    others = [op for op in loop.body.ops[:-1] if op.name not in _LINEAR and not linear.isdisjoint(op.free_values())]
    dtypes = {op.result.dtype if op.name == "cast" else state.dtype for op in others}
    return dtypes.pop() if state.dtype is float32 and dtypes in ({float16}, {bfloat16}) else state.dtype


def remove_dead_stores(body: Block) -> None:
    """DCE that follows memory too: a store is dead if no result depends on its array."""
    live, needed = set(body.yielded), set[Op]()
    writes = [x for found in accesses_in(body.ops, written_memory(body)).values() for x in found if x.writes]
    while found := [x for x in writes if x.op.operands[0] in live and x.op not in needed]:
        needed.update(x.op for x in found)
        live |= backward_slice(
            (value for x in found for op in (x.op, *x.within) for value in direct_inputs(op)), body.ops
        )
    dead = {x.op for x in writes} - needed
    expand_ops(body, lambda op: [] if op in dead else [op])
    remove_dead_code(body)


class Replayer(Rewriter):
    def forwards(self, loop: Op) -> tuple[LoopAxis, Size]:
        """Returns an axis along which to replay the iterations of `loop`, and the position of the present one."""
        axis = self.copy_axis(loop.axes[0])
        return axis, axis.position.size

    def backwards(self, loop: Op) -> tuple[LoopAxis, Size]:
        ((span, position, size),) = loop.axes
        trips = ceil_divide(span.stop - span.start, step := span.step or 1)
        axis = new_axis(Range(0, trips), position.name)
        self.bind(position, self.index(at := span.start + (trips - 1 - axis.position.size) * step))
        if size:
            self.bind(size, self.index(minimum(step, span.stop - at)))
        return axis, at

    def rewrite(self, op: Op) -> Sequence[Value]:
        if OPS[op.name].effect is Effect.WRITE or TAPE in op.attributes:
            return self.copy(op, None, **{REPLAYED: True})
        return self.copy(op)
