"""Builds the forward and backward functions. The backward one rematerializes all but a few small, costly arrays."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tkdsl.errors import ArgumentError
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Block, Function, Memory, Op, Value
from tkdsl.ir.dtypes import widened
from tkdsl.ir.ops import OPS, Effect, axis_map, written_memory
from tkdsl.ir.sizes import symbols
from tkdsl.ir.verify import verify
from tkdsl.lowering.algebra.concatenations import distribute_over_concatenations
from tkdsl.lowering.algebra.costs import Pricing
from tkdsl.lowering.algebra.reassociation import reorder_block
from tkdsl.lowering.algebra.selections import push_selections
from tkdsl.lowering.autodiff.atomics import refuse_old_values
from tkdsl.lowering.autodiff.complex_arrays import with_complex_arrays
from tkdsl.lowering.autodiff.data_movement import ArrayBuilder
from tkdsl.lowering.autodiff.loops.checkpointing import Checkpointer
from tkdsl.lowering.autodiff.loops.costs import LoopCosts
from tkdsl.lowering.autodiff.loops.exact_sums import make_sums_exact
from tkdsl.lowering.autodiff.loops.normalization import normalized, reopen_tiles, without_tiling
from tkdsl.lowering.autodiff.loops.register_pressure import reorder_for_registers
from tkdsl.lowering.autodiff.loops.reverse_regions import Place, RegionReversePass
from tkdsl.lowering.autodiff.loops.statistics import store_statistics
from tkdsl.lowering.autodiff.loops.stepped_scans import step_scans
from tkdsl.lowering.autodiff.loops.tapes import Tapes, remove_dead_stores
from tkdsl.lowering.autodiff.normalizers import factor_normalizers
from tkdsl.lowering.autodiff.primal import Primal, changed_by, depending_on, mark_speculated, refuse_updates
from tkdsl.lowering.autodiff.reverse_mode import ReversePass
from tkdsl.lowering.autodiff.rounded_results import narrow_gradient_formulas
from tkdsl.lowering.autodiff.saved_matmuls import worth_saving
from tkdsl.lowering.autodiff.shift_invariance import ShiftAnalysis
from tkdsl.lowering.chip import HOPPER, Chip
from tkdsl.lowering.fusion.sizing import Sizing
from tkdsl.lowering.pass_manager import room_for_passes
from tkdsl.lowering.passes.accesses.slice_pushdown import is_whole
from tkdsl.lowering.passes.gradient_stops import drop_stops
from tkdsl.lowering.passes.matmuls.matmul_epilogues import fold_epilogues
from tkdsl.lowering.passes.numerics.corrected_two_pass import sum_in_mean
from tkdsl.lowering.passes.numerics.length_masks import clear_past_lengths
from tkdsl.lowering.passes.numerics.ordered_sums import sums_under_extremes
from tkdsl.lowering.passes.simplify import Simplifier, simplify
from tkdsl.lowering.prepare import measure_call


@dataclass(frozen=True)
class Gradient:
    """`forward` returns the function's results, and then `saved` more arrays.

    `backward` takes the function's parameters, all that `forward` returns, and the cotangents that are given. It
    returns the gradients that are wanted, and `reads` only some of its parameters. Both have the function's sizes.
    """

    forward: Function
    backward: Function
    saved: int
    reads: tuple[int, ...]


@room_for_passes()
@with_complex_arrays
def differentiate(
    function: Function,
    wanted: Sequence[int],
    given: Sequence[int] | None = None,
    assumptions: Assumptions | None = None,
    chip: Chip | None = HOPPER,
) -> Gradient:
    """`wanted` indexes float parameters. `given` indexes the results that have cotangents (default: all floats).

    With `assumptions` and a `chip`, the forward function gets the algebraic rewrites that it would have had without a
    gradient, so that its results are the same and nothing is saved that those rewrites avoid. That may add guards.
    """
    function = simplify(fold_epilogues(function))
    refuse_updates(function)
    mark_speculated(function)
    narrow_gradient_formulas(function)
    parameters = [function.parameters[i] for i in wanted]
    if unfit := [value.name for value in parameters if not value.dtype.is_float]:
        raise ArgumentError(f"`{unfit[0]}` has no gradient, since it holds no floats", function.location)
    if assumptions and chip:
        measure_call(function, assumptions, chip)
    if given is None:
        given = [i for i, result in enumerate(function.body.yielded) if result.dtype.is_float]
    refuse_old_values(function.body, [function.body.yielded[i] for i in given])
    costs = LoopCosts(function, assumptions or Assumptions(for_call=False), chip or HOPPER)
    has_loops = any(op.regions for op in function.body.ops)
    stepped = step_scans(without_tiling(function, costs) if has_loops else function, parameters, costs)
    if stepped is not function:
        return _through_loops(function, normalized(stepped, costs), parameters, given, costs)
    if assumptions and chip:
        function = _distributed(push_selections(function, assumptions), parameters, assumptions, chip)
    primal = Primal(function, parameters)
    reverse = ReversePass(primal)
    cotangents = _reverse(reverse, function, parameters, given)

    dissolved = _reorder(function, primal, assumptions, chip) if assumptions and chip else []
    ops = [*(op for op in primal.ops if OPS[op.name].effect is not Effect.ORDERED), *dissolved, *reverse.block.ops]
    keeps = {value: keep for op in primal.ops for value in op.results if (keep := _saved_form(value, primal, function))}
    live, needed = _liveness(ops, keeps)
    if assumptions and chip:
        repeated = [op for op in primal.ops if op.name == "dot" and op in live]
        forms = {op: keep for op in repeated if (keep := _saved_form(op.result, primal, function, of_any_size=True))}
        candidates = {op: keep.value for op, keep in forms.items()}
        if costly := worth_saving(candidates, primal.ops, Sizing(function, assumptions, chip)):
            keeps |= {op.result: forms[op] for op in costly}
            live, needed = _liveness(ops, keeps)
    if scans := [op for op in sums_under_extremes(needed, live) if op.name == "scan"]:  # their order is free
        keeps |= {value: _Saved(value) for op in primal.ops if op in scans for value in op.results}
        live, needed = _liveness(ops, keeps)
    for op in sums_under_extremes(needed, live):
        op.attributes["ordered"] = True
    saved = [keeps[value].value for value in needed if not keeps[value].result]
    forward = _forward(function, primal, saved)
    returned = [_parameter(result, "") for result in forward.body.yielded]
    buffers = dict(zip([*primal.results, *saved], returned))
    kept = {value: (keeps[value], buffers[keeps[value].result or keeps[value].value]) for value in needed}
    rematerializer = _Rematerializer(kept, reverse.shifts.weights, live)
    backward = _backward(function, [*returned, *cotangents], ops)
    return _gradient(forward, rematerializer.run(backward), len(saved))


def _through_loops(
    forward: Function, function: Function, wanted: Sequence[Value], given: Sequence[int], costs: LoopCosts
) -> Gradient:
    """The forward function stays as it was written, and saves nothing. `function` is the same in normal form."""
    tapes, body = Tapes(function), Block(ops=function.body.ops[:-1])
    own = written_memory(body)
    tapes.note_overwritten(body, active := depending_on(wanted, body.ops))
    Checkpointer(tapes, costs).plan(body, active)
    reverse = RegionReversePass(Primal(function, wanted, body.ops), Place(function, tapes, costs, {}))
    cotangents = _reverse(reverse, function, wanted, given)
    body.ops += reverse.block.ops
    tapes.finish(body)
    if forward.grids():
        make_sums_exact(body, tapes, own)
        remove_dead_stores(body)
    reopen_tiles(body, costs)
    tapes.become_results(body)
    tapes.declare(body)
    returned = [_parameter(result, "") for result in forward.body.yielded]
    backward = simplify(_backward(function, [*returned, *cotangents], body.ops))
    reorder_for_registers(backward, costs)
    return _gradient(forward, store_statistics(backward, cotangents), 0)


def _reverse(reverse: ReversePass, function: Function, wanted: Sequence[Value], given: Sequence[int]) -> list[Value]:
    """Emits the backward pass and its `return`. Returns the parameters that hold the cotangents."""
    results, reverse.location = reverse.primal.results, function.location
    cotangents = [_parameter(results[i], "d_") for i in given]
    for i, cotangent in zip(given, cotangents):
        reverse.accumulate(results[i], reverse.contents(cotangent))
    reverse.run(reverse.primal.ops)
    reverse.location = function.location
    gradients: list[Value] = []
    for parameter in wanted:
        gradients.append(_as_result(reverse, parameter, gradients))
    reverse.add("return", gradients, single=False)
    return cotangents


def _backward(function: Function, added: Sequence[Value], ops: list[Op]) -> Function:
    name, parameters = f"{function.name}_backward", [*function.parameters, *added]
    return Function(name, parameters, function.sizes, Block(), Block(ops=ops), location=function.location)


def _gradient(forward: Function, backward: Function, saved: int) -> Gradient:
    backward = simplify(clear_past_lengths(factor_normalizers(simplify(drop_stops(backward, is_user_stop_kept=True)))))
    verify(backward, "differentiation")
    used = {value for op in backward.body.walk() for value in op.inputs()}
    return Gradient(forward, backward, saved, tuple(i for i, value in enumerate(backward.parameters) if value in used))


def _distributed(function: Function, wanted: Sequence[Value], assumptions: Assumptions, chip: Chip) -> Function:
    """A maximum that has a gradient stays whole, since ties between its parts would not share that evenly."""
    if not any(op.name == "concatenate" for op in function.body.ops):
        return function
    primal = Primal(function, wanted)
    with_gradients = primal.active - ShiftAnalysis(primal).invariant
    extremes = {op for value in with_gradients if (op := value.made_by("reduce")) and op["kind"] in ("max", "min")}
    return distribute_over_concatenations(function, assumptions, chip, extremes)


def _reorder(function: Function, primal: Primal, assumptions: Assumptions, chip: Chip) -> list[Op]:
    """Reorders the primal's contractions, and returns the ops that only the backward pass still uses.

    That pass was derived from the written order, whose range it keeps when it is reordered in its turn.
    """
    added = primal.ops[len(function.body.ops) - 1 :]
    notes, dissolved = reorder_block(function.body, Pricing(Sizing(function, assumptions, chip), chip.rates))
    function.notes = [*function.notes, *notes]
    primal.ops = [*function.body.ops[:-1], *added]
    for op in (op for op in (*primal.ops, *dissolved) if op.name in ("dot", "reduce")):
        op.attributes["settled"] = True
    return dissolved


def _parameter(like: Value, prefix: str) -> Value:
    return Value(Memory(like.dtype, like.shape), prefix + (like.name or "result"))


def _as_result(reverse: ReversePass, parameter: Value, taken: Sequence[Value]) -> Value:
    total = reverse.total(parameter) or reverse.zeros(parameter.shape, parameter.dtype)
    widening = total.made_by("cast")
    gradient = reverse.cast(
        widening.operands[0] if widening and widening.operands[0].dtype is parameter.dtype else total, parameter.dtype
    )
    load = gradient.made_by("load")
    if load and is_whole(load) and (memory := load.operands[0]).producer in reverse.block.ops and memory not in taken:
        return memory  # A scatter has already built the gradient in this memory.
    gradient.name = gradient.name or f"d_{parameter.name}"
    return reverse.in_memory(gradient)


class _Saved(NamedTuple):
    """A saved activation. It is saved as `value`, after the invertible `steps`, and may be one of the results."""

    value: Value
    steps: tuple[Op, ...] = ()
    result: Value | None = None


def _saved_form(value: Value, primal: Primal, function: Function, of_any_size: bool = False) -> _Saved | None:
    """Checkpointing policy: saves a convolution, and a reduction or matmul that is small or contracts a large array."""
    op = value.made_by("reduce", "dot", "conv", "topk", "div")
    if op and op.name == "div" and not sum_in_mean(op):  # A corrected mean cannot be recomputed from its sum.
        return None
    known = {*function.sizes, *function.parameters}
    if not op or not known.issuperset(symbol for size in value.shape for symbol in symbols(size)):
        return None
    keep = own = _Saved(value)
    while True:
        users = primal.users.get(keep.value, [])
        for store in (user for user in users if user.name == "store" and is_whole(user)):
            writers = [user for user in primal.users[store.operands[0]] if OPS[user.name].effect is Effect.WRITE]
            if store.operands[0] in primal.results and len(writers) == 1:
                return keep._replace(result=store.operands[0])
        if len(users) != 1 or not _is_invertible(users[0]):
            break
        keep = _Saved(users[0].result, (*keep.steps, users[0]))
        own = keep if users[0].name == "cast" and keep.value.dtype.is_narrow_float else own
    if op.name != "dot":
        return own if op.name == "conv" or primal.is_small(value) else None
    larger = [operand for operand in op.operands if primal.volume(operand) >= primal.volume(value)]
    contracts = any(primal.volume(x) > primal.volume(value) and not primal.is_small(x) for x in larger)
    return own if of_any_size or contracts or (larger and primal.is_small(value)) else None


def _is_invertible(op: Op) -> bool:
    """Whether the operand can be recovered exactly, or to within a rounding that all of its users see anyway."""
    if op.name == "cast":
        return all(value.dtype.is_float and not value.dtype.is_float8 for value in (*op.operands, op.result))
    if op.name == "arrange":
        return all(size == 1 for size, axis in zip(op.result.shape, op["axes"]) if axis is None)
    return op.name == "reshape" and op.operands[0].rank > 0


def _liveness(ops: Sequence[Op], kept: Collection[Value]) -> tuple[set[Op], list[Value]]:
    """Returns the ops that the last op needs if the `kept` values are loaded, and the kept values that are used."""
    values, live = set(ops[-1].operands), {ops[-1]}
    for op in reversed(ops):
        if any(value in values and value not in kept for value in changed_by(op)):
            live.add(op)
            values.update(op.inputs())
    return live, [value for value in kept if value in values]


def _forward(function: Function, primal: Primal, saved: Sequence[Value]) -> Function:
    builder, end = ArrayBuilder(Block(ops=list(primal.ops))), function.body.ops[-1]
    results = list(end.operands)
    for value in saved:
        builder.location = value.producer.location if value.producer else end.location
        results.append(builder.in_memory(value))
        results[-1].name = f"saved_{value.name or len(results)}"
    builder.location = end.location
    builder.add("return", results, single=end["single"] and not saved)
    return simplify(replace(function, body=builder.block))


class _Rematerializer(Simplifier, ArrayBuilder):
    """Copies the `live` ops into the backward function, and loads the saved arrays instead of recomputing them."""

    def __init__(
        self, kept: Mapping[Value, tuple[_Saved, Value]], weights: Collection[Value], live: Collection[Op]
    ) -> None:
        super().__init__(set())
        self.kept, self.weights, self.live = kept, weights, live

    def visit(self, op: Op) -> None:
        self.location = op.location
        if op in self.live:
            self.written.update(op.results if op.name == "alloc" else ())
            super().visit(op)
        for value in (value for value in op.results if value in self.kept):
            keep, memory = self.kept[value]
            loaded = self.contents(memory)
            for step in reversed(keep.steps):
                loaded = self._inverted(step, loaded)
            self.bind(value, loaded)

    def _inverted(self, op: Op, value: Value) -> Value:
        type = self.type_of(op.operands[0])
        if op.name == "arrange":
            return self.arrange(value, axis_map(op)[0], type.shape)
        return self.cast(value, type.dtype) if op.name == "cast" else self.reshaped(value, type.shape)

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name == "div" and op.operands[1] in self.weights and op.result.dtype is widened(op.result.dtype):
            weights, total = (self.formula(self[value]) for value in op.operands)
            return [(weights * (1 / total)).value]  # This needs only one division for each row.
        return super().rewrite(op)
