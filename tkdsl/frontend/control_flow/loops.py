"""Loops. Constant ones unroll; the others become `for` and `grid` ops."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Sequence
from typing import Any

from tkdsl.errors import CompileError
from tkdsl.frontend.control_flow import merging
from tkdsl.frontend.control_flow.branches import Branching
from tkdsl.frontend.control_flow.conditional_memory import mark_chosen
from tkdsl.frontend.control_flow.merging import Fixed, Form, Mismatch
from tkdsl.frontend.control_flow.paths import Ending, NeverTaken, Outcome, Variables, exits
from tkdsl.frontend.frames import Unavailable, assigned_names
from tkdsl.frontend.operators import condition, elements
from tkdsl.frontend.updates import is_updated_in_place
from tkdsl.ir.analysis.dependence import forward_slice
from tkdsl.ir.builder import loop_body, new_axis
from tkdsl.ir.core import Block, LoopAxis, Op, Range, Value
from tkdsl.ir.ops import ENDLESS, reads_memory, written_memory
from tkdsl.ir.ops.gather_scatter import fetches
from tkdsl.ir.sizes import Expr, at_most
from tkdsl.language import loops
from tkdsl.language.limits import MOST_UNROLLED, ROLL_UP, LimitExceeded
from tkdsl.language.scope import current
from tkdsl.language.values import Array, NeedsConstant, Tile, what

SHORT_LOOP = 64  # iterations up to which a constant loop is unrolled, even if a run-time loop would do
_ENDING = "<ending>"  # carried round a loop like a variable
_KEEP_TYPE = "start it with the shape and dtype that it will have, as in `tk.zeros((m, n), tk.float32)` or `astype`"
_LOOP_LOCAL = Unavailable("was first set inside a loop, and is unavailable after it", "give it a value before the loop")
_GRID_LOCAL = Unavailable(
    "is assigned inside a grid, and nothing is carried between grid iterations or out of them",
    "store into an array instead, or accumulate in a plain `for` over `tk.tiles`",
)


class Looping(Branching):
    def execute_While(self, node: ast.While) -> Outcome:
        variables, ops = dict(self.frame.variables), list(self.scope.block.ops)
        lists = [(x, list(x)) for x, _ in self.made_in.values() if isinstance(x, list) and self.is_mutable(x)]

        def start_again() -> None:
            self.frame.variables, self.scope.block.ops[:] = dict(variables), ops
            for changed, items in lists:
                changed[:] = items

        if (ending := self._unroll_while(node, SHORT_LOOP)) is None:
            start_again()
            try:
                ending = self._loop(node, loops.Loop(Range(0, ENDLESS)), self.test(node.test))
            except NeedsConstant:
                start_again()
                if (ending := self._unroll_while(node, MOST_UNROLLED + 1)) is None:
                    raise
        if isinstance(node.test, ast.Constant) and node.test.value and ending.broke is False:
            ending = ending._replace(returned=True)  # nothing else leaves `while True`
        return self._after(node, ending)

    def _unroll_while(self, node: ast.While, patience: int) -> Ending | None:
        """None if the iteration count is not constant, or if the iterations emit ops and outnumber `patience`."""
        ending, emitted = Ending(), self.scope.ops_made
        for iteration in range(MOST_UNROLLED + 1):
            if (going := condition(ending.going)) is not True or (going := self.test(node.test)) is not True:
                return ending if going is False else None
            if iteration >= patience and self.scope.ops_made > emitted:
                return None
            ending = self._iteration(node)
        raise _too_many_iterations()

    def execute_For(self, node: ast.For) -> Outcome:
        return self._after(node, self._run_over(node, self.evaluate(node.iter)))

    def _run_over(self, node: ast.For, over: Any) -> Ending:
        if isinstance(over, loops.Grid):
            self._grid(node, over)
            return Ending()
        if isinstance(over, loops.Loop):
            return self._loop(node, over)
        if isinstance(over, range):
            variables = self.frame.variables
            try:
                return self._loop(node, loops.counted(over.start, over.stop, over.step), is_short=not over[SHORT_LOOP:])
            except NeedsConstant:  # such as `weights[i]`, on a tuple
                if over[MOST_UNROLLED:]:
                    raise
                self.frame.variables = variables
        with self.at(node.iter):
            items = elements(over)
        if len(items) > MOST_UNROLLED:
            raise _too_many_iterations()
        ending = Ending()
        for item in items:
            ending = self.select(
                condition(ending.going), functools.partial(self._iteration, node, item), _giving(ending)
            )
        return ending

    def _after(self, node: ast.For | ast.While, ending: Ending) -> Outcome:
        def unless_broken() -> Outcome:
            broke = bool(node.orelse) and condition(ending.broke)
            return self.branch(broke, _giving(None), lambda: self.run(node.orelse))

        return self.branch(condition(ending.returned), _giving(self.returning(ending.result)), unless_broken)

    def _iteration(self, node: ast.For | ast.While, item: Any = None, of_grid: bool = False) -> Ending:
        if isinstance(node, ast.For):
            self.assign(node.target, item)
        outcome = self.run(node.body)
        if of_grid and (early := [exit for exit in exits(outcome) if exit.ending.going is not True]):
            message = "a grid cannot be left early, because its iterations have no order"
            raise CompileError(message, early[0].location, "skip one iteration with `continue`, or use a plain `for`")
        ending: Ending = self.finish(outcome, lambda exit: exit.ending if exit else Ending())
        return ending

    def _rebound_names(self, node: ast.For | ast.While) -> list[str]:
        in_memory = [name for name, item in self.frame.variables.items() if is_updated_in_place(item)]
        return assigned_names([node.target if isinstance(node, ast.For) else node.test, *node.body], in_memory)

    def _axis(self, loop: loops.Loop, target: ast.expr | None) -> tuple[LoopAxis, Any]:
        """A new loop axis, and what the user's variable holds."""
        axis = new_axis(loop.range, target.id if isinstance(target, ast.Name) else "")
        if not axis.tile_size:
            return axis, loop.offset + loop.scale * axis.position.size
        self.scope.tile_names[axis.tile_size] = axis.position.name or "tile"
        return axis, Tile(axis.position.size, axis.tile_size.size)

    def _grid(self, node: ast.For, grid: loops.Grid) -> None:
        scope, count = self.scope, len(grid.loops)
        names = getattr(node.target, "elts", None)
        if names and (count == 1 or len(names) != count) and not any(isinstance(n, ast.Starred) for n in names):
            message = f"this grid has {count} {'axis' if count == 1 else 'axes'}, which {len(names)} names cannot take"
            hint = "give each axis one name: `for m in tk.grid(x)`, `for m, n in tk.grid(x, y)`"
            raise CompileError(message, self.frame.locate(node.target), hint)
        targets: list[Any] = [node.target] if count == 1 else names or []
        axes, items = zip(*map(self._axis, grid.loops, targets + [None] * count))
        before, was_in_grid, was_parallel = self.frame.variables, scope.in_grid, self.is_parallel
        self.is_parallel |= not all(at_most(span.stop - span.start, span.step or 1) for span, _, _ in axes)
        local = dict.fromkeys(self._rebound_names(node), _GRID_LOCAL)
        self.frame.variables, scope.in_grid = before | local, True
        entries = [axis.range for axis in axes]
        try:
            with scope.looping(entries), scope.inside(loop_body(axes)) as body:
                self._iteration(node, items[0] if count == 1 else items, of_grid=True)
        except NeverTaken as refusal:
            self._refuse_entry(entries, refusal)
            return
        finally:
            self.frame.variables, scope.in_grid, self.is_parallel = before | local, was_in_grid, was_parallel
        scope.grid(axes, body)

    def _refuse_entry(self, entries: Sequence[Range | Value], refusal: NeverTaken) -> None:
        """Stands for a loop whose first iteration raises."""
        scope = self.scope
        with scope.at(refusal.location):
            if scope.are_entered(entries):
                self._refuse(refusal.message)
            entered = functools.reduce(functools.partial(scope.elementwise, "and"), scope.entry_conditions(entries))
            self._require(scope.elementwise("not", entered), refusal.message)

    def _loop(self, node: ast.For | ast.While, loop: loops.Loop, going: Any = True, is_short: bool = False) -> Ending:
        """Parse the body repeatedly, until the types of the loop-carried variables reach a fixed point."""
        scope, before = self.scope, self.frame.variables
        target = node.target if isinstance(node, ast.For) else None
        rebound, own = self._rebound_names(node), assigned_names([target] if target else [])
        lost = {name: _LOOP_LOCAL for name in rebound if name not in before or name in own}
        forms: dict[str, Form] = {name: Fixed(before[name]) for name in rebound if name not in lost}
        for name in self.carried_before.get(place := (node, self.frame.caller), ()):
            if name in forms and isinstance(before[name], Array | Expr):
                forms[name] = merging.slot_for(before[name])
        entries: list[Range | Value] = [loop.range if isinstance(going, bool) else going.value]
        settled, after = False, before
        while not settled:
            axis, item = self._axis(loop, target)
            self.short_counters.update([axis.position] if is_short else [])
            carried = _carried_values(forms)
            try:
                with scope.looping(entries), scope.inside(loop_body([axis], carried)) as body:
                    merged = mark_chosen(merging.rebuild_all(forms, carried), before, after)
                    self.frame.variables = before | lost | merged
                    ending = self._iteration(node, item)
                    if isinstance(node, ast.While):
                        test = functools.partial(self.test, node.test)
                        ending = ending._replace(going=self.select(condition(ending.going), test, _giving(False)))
            except NeverTaken as refusal:
                self.frame.variables = before | lost
                self._refuse_entry(entries, refusal)
                return Ending()
            after = self.frame.variables
            settled = _widen(forms, lost, before, after, axis)
        self.carried_before[place] = [name for name, form in forms.items() if isinstance(form, merging.Slot)]

        # The body never reads the ending, so finding its form takes no further parse. Its flag is carried first.
        ending_form = _ending_form(Ending(going), ending, axis)
        carried = _carried_values({_ENDING: ending_form}) + carried
        forms = {_ENDING: ending_form, **forms}
        with scope.inside(body):
            scope.add("yield", merging.flatten_all(forms, after | {_ENDING: ending}))
        initial = merging.flatten_all(forms, before | {_ENDING: Ending(going)})
        guarded = isinstance(ending_form, Ending) and not isinstance(ending_form.going, Fixed)
        body.arguments = loop_body([axis], carried).arguments
        op = scope.loop(axis, initial, body, guarded)
        may_leave = ending.going is False or ending.broke is not False or ending.returned is not False
        if isinstance(node, ast.While) and not (guarded and (may_leave or _may_change(op))):
            hint = "update what the condition reads inside the loop, or leave it with `break`"
            raise CompileError("this loop never ends once it starts", self.frame.locate(node.test), hint)
        for result, inner in zip(op.results, carried):
            result.name = inner.name
        merged = mark_chosen(merging.rebuild_all(forms, op.results), before, after | {_ENDING: ending})
        self.frame.variables = before | lost | merged
        return self.frame.variables.pop(_ENDING)  # type: ignore[no-any-return]


def _carried_values(forms: dict[str, Form]) -> list[Value]:
    return [Value(slot.type, name.strip("<>")) for name, form in forms.items() for slot in merging.slots(form)]


def _joined(form: Form, item: Any, axis: LoopAxis) -> Form:
    """Join a loop-carried variable's form with `item`. Its shape may not depend on values defined in the loop."""
    with current().inside(Block()):  # the ops that it makes are thrown away
        joined = merging.join(form, item)
    if any(axis.position.order <= symbol.order for slot in merging.slots(joined) for symbol in slot.symbols()):
        raise Mismatch
    return joined


def _widen(
    forms: dict[str, Form], lost: dict[str, Unavailable], before: Variables, after: Variables, axis: LoopAxis
) -> bool:
    """Widen `forms` to hold what the body left in each variable. Returns True if nothing changed."""
    settled = True
    for name, form in list(forms.items()):
        try:
            forms[name] = _joined(form, after[name], axis)
            settled &= forms[name] is form
        except Mismatch:  # an error only if the variable is really read, in the next iteration or after the loop
            reason = f"enters the loop as {what(before[name])}, but comes round as {what(after[name])}"
            lost[name] = after[name] if isinstance(after[name], Unavailable) else Unavailable(reason, _KEEP_TYPE)
            del forms[name]
            settled = False
    return settled


def _ending_form(first: Ending, later: Ending, axis: LoopAxis) -> Form:
    try:
        return _joined(Fixed(first), later, axis)
    except Mismatch:
        hint = "give every `return` one dtype, and one shape that does not depend on the loop's tile"
        raise CompileError("the results that this loop returns do not match", hint=hint) from None


def _too_many_iterations() -> LimitExceeded:
    return LimitExceeded(f"this loop unrolls more than {MOST_UNROLLED} times", hint=ROLL_UP)


def _giving(item: Any) -> Callable[[], Any]:
    return lambda: item


def _may_change(loop: Op) -> bool:
    """Whether the guard of a loop can differ from one iteration to the next."""
    written = written_memory(loop)
    reads = {op for op in loop.walk() if (reads_memory(op) or fetches(op)) and op.operands[0] in written}
    rereading = (op for op in loop.body.ops if not reads.isdisjoint(op.walk()))
    varying = [*loop.body.arguments, *(result for op in rereading for result in op.results)]
    return loop.body.yielded[0] in forward_slice(varying, loop.body.ops, inputs=Op.free_values)
