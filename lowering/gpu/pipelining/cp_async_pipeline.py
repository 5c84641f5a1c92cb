"""The multistage `cp.async` pipeline, for grids without a producer: the computing threads copy tiles ahead.

One barrier per iteration replaces a ring buffer's "full" and "empty" mbarriers. After it, every thread's copies for
this iteration have landed, and every thread has finished with the slots that the next copies will overwrite.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tkdsl.ir.analysis.dependence import backward_slice
from tkdsl.ir.builder import loop_body
from tkdsl.ir.core import Op, Value
from tkdsl.ir.ops import is_guarded, is_pure, reads_memory
from tkdsl.ir.ops.scheduled import Channel, channels_of
from tkdsl.ir.rewrite import Rewriter
from tkdsl.ir.sizes import Size
from tkdsl.lowering.gpu.memory.shared_allocation import check_fit
from tkdsl.lowering.gpu.targets import Machine
from tkdsl.lowering.gpu.warp_specialization.roles import receive, start_copy


def pipeline_cp_async(grid: Op, machine: Machine) -> None:
    if not any(channel.source == channel.destination for channel in grid["channels"]):
        return
    # This is checked first, because the pipeline's prologue grows with the depth.
    check_fit(grid, sum(c.depth * c.slot_size for c in grid["channels"]), machine, "the ring buffers need")
    prefetcher = _Prefetcher(channels_of(grid))
    prefetcher.visit_all(grid.body.ops)
    grid.body.ops = prefetcher.block.ops


def _address_ops(load: Op, loop: Op) -> set[Op] | None:
    """The ops of the loop that the load's address needs, or None if it depends on an earlier iteration."""
    wanted = backward_slice(load.inputs(), loop.body.ops)
    needed = {op for op in loop.body.ops if not wanted.isdisjoint(op.results)}
    return needed if wanted.isdisjoint(loop.carried) and all(is_pure(op) or reads_memory(op) for op in needed) else None


class _Prefetcher(Rewriter):
    def __init__(self, channels: Mapping[str, Channel]) -> None:
        super().__init__()
        self.channels = channels
        self.prefetched: set[Op] = set()

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name == "for" and not is_guarded(op):
            copies = (load for load in op.body.ops if "channel" in load.attributes and load["part"] >= 0)
            deep = (load for load in copies if self.channels[load["channel"]].depth > 1)
            if ahead := {load: ops for load in deep if (ops := _address_ops(load, op)) is not None}:
                return self._pipelined(op, ahead)
        if "channel" not in op.attributes:
            return self.copy(op)
        if op not in self.prefetched and op["part"] >= 0:
            self.add("barrier")
            start_copy(self, "copy", op)
            self.add("copy_commit")
            self._await(0)
        return [receive(self, op)]

    def _await(self, pending: int) -> None:
        self.add("copy_wait", pending=pending)
        self.add("barrier")

    def _pipelined(self, loop: Op, ahead: dict[Op, set[Op]]) -> list[Value]:
        self.prefetched.update(ahead)
        lead = min(self.channels[load["channel"]].depth for load in ahead) - 1
        axis = self.copy_axis(loop.axes[0])
        step = axis.range.step or 1
        self.add("barrier")  # The loop may have run before, and its last tiles may still be in use.
        for iteration in range(lead):
            self._copy_iteration(loop, ahead, axis.range.start + iteration * step)
        carried = [Value(value.type, value.name) for value in loop.carried]
        for old, new in zip(loop.carried, carried):
            self.bind(old, new)
        with self.inside(loop_body([axis], carried)) as body:
            self._await(lead - 1)
            self._copy_iteration(loop, ahead, axis.position.size + lead * step)
            self.visit_all(loop.body.ops)
        self.location = loop.location
        return self.loop(axis, [self[value] for value in loop.operands], body).results

    def _copy_iteration(self, loop: Op, ahead: dict[Op, set[Op]], position: Size) -> None:
        """Issues one commit group. It is committed even when empty, because `cp.async.wait_group` counts groups."""
        self.location = loop.location
        copier = Rewriter(sizes=self.sizes | {loop.axes[0].position: position})
        copier.values = dict(self.values)
        for op in loop.body.ops:
            if op in ahead:
                start_copy(copier, "copy", op)
            if any(op in needed for needed in ahead.values()):
                copier.visit(op)
        exists = self.elementwise("lt", self.index(position), self.index(self.mapped(loop.axes[0].range.stop)))
        self.when(exists, copier.block.ops)
        self.add("copy_commit")
