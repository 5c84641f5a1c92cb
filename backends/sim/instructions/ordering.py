"""Fences, what strong accesses and arrivals release and acquire, and the order between launches."""

from __future__ import annotations

from collections.abc import Callable

from ..execution.lanes import Lanes
from ..execution.machine import Step, Warpgroup
from ..memory.base import Access
from ..memory.state_spaces import route
from ..ptx.opcodes import Opcode, instruction
from ..ptx.operands import Instruction
from ..ptx.types import DTYPES, Array
from ..race_detection.clocks import FENCED_GLOBAL, FENCED_SHARED, Clock
from ..race_detection.patterns import Scope, Semantics

SCOPES = "cta|cluster|gpu|sys"


def scope_of(op: Opcode, default: Scope = Scope.GPU) -> Scope:
    return Scope.BLOCK if "cta" in op else Scope.CLUSTER if "cluster" in op else default


def release(group: Warpgroup, lanes: Lanes, clock: Clock, scope: Scope, is_relaxed: bool) -> None:
    """An arrival publishes these threads' vector clocks or, if relaxed, what earlier fences of this scope released."""
    if is_relaxed:
        group.patterns.release_relaxed(lanes, scope, clock)
        if group.launch.program.cta_group:  # tcgen05 has fences of its own, and needs only the order of execution
            group.vector_clocks.release(lanes, whole := group.clocks.blank())
            clock.merge(whole.of_agents(group.clocks.tensor_agents))
    else:
        group.vector_clocks.release(lanes, clock)


def acquire(group: Warpgroup, lanes: Lanes, clock: Clock, scope: Scope, is_relaxed: bool) -> None:
    """A wait merges a published clock into these threads' own or, if relaxed, saves it for a fence of this scope."""
    if is_relaxed:
        group.patterns.acquire_relaxed(lanes, scope, clock)
        if group.launch.program.cta_group:
            group.vector_clocks.acquire(lanes, clock.of_agents(group.clocks.tensor_agents))
    else:
        group.vector_clocks.acquire(lanes, clock)


def strong_ordering(op: Opcode, count: int) -> Callable[[Access, str, Array], None]:
    """What applies a strong access's release and acquire semantics once it is made, to each element of its vector."""
    semantics = Semantics(
        scope_of(op),
        acquires="acquire" in op or "acq_rel" in op,
        releases="release" in op or "acq_rel" in op,
        reads=op.name in ("ld", "atom"),
        writes=op.name != "ld",
        is_update=op.name in ("atom", "red"),
    )
    size = DTYPES[op.type].itemsize

    def order(access: Access, space: str, addresses: Array) -> None:
        group = access.group
        if semantics.releases or not group.patterns.is_idle:
            for memory, part, first in route(access, space, addresses):
                for offsets in (first + size * element for element in range(count)):
                    places = zip(offsets.tolist(), memory.weak_write_times(part, offsets // size, size).tolist())
                    group.patterns.access(part.lanes, semantics, memory.release_sequences, size, places)
        group.clocks.tick()

    return order


@instruction(f"fence [sc|acq_rel|acquire|release] {SCOPES}", "membar cta|gl|sys")
def fence_memory(ins: Instruction) -> Step:
    op = ins.opcode
    semantics = Semantics(scope_of(op), acquires="release" not in op, releases="acquire" not in op)
    return lambda group, lanes: group.patterns.fence(lanes, semantics)


@instruction("fence mbarrier_init release cluster")
def fence_mbarrier_init(ins: Instruction) -> Step:
    return lambda group, lanes: group.patterns.fence_initialisations(lanes)


@instruction("fence proxy async [global|shared::cta|shared::cluster]")
def fence_async_proxy(ins: Instruction) -> Step:
    planes = {"generic": (FENCED_SHARED, FENCED_GLOBAL), "global": (FENCED_GLOBAL,)}.get(ins.opcode.space)
    return lambda group, lanes: group.vector_clocks.fence_proxy(lanes, planes or (FENCED_SHARED,))


@instruction("fence|membar proxy alias", f"fence proxy tensormap::generic release|acquire {SCOPES}")
def fence_unchecked(ins: Instruction) -> Step:
    """What these order is always in order here."""
    ins.expect(2 if "acquire" in ins.opcode else 0)  # the tensor map's address and size
    return lambda group, lanes: None


@instruction("griddepcontrol wait")
def wait_for_earlier_launches(ins: Instruction) -> Step:
    def step(group: Warpgroup, lanes: Lanes) -> None:
        group.vector_clocks.observe(lanes, group.clocks.earlier_launches, 1)
        group.launch.memory.has_waited = True

    return step
