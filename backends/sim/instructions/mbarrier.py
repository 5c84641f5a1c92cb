"""The mbarrier instructions."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tkdsl.errors import BackendError, BoundsError, RaceError

from ..execution.barriers import MBARRIER_LIMIT, MBarrier
from ..execution.lanes import WARP_OF_THREAD, WIDTH, Lanes
from ..execution.machine import Block, Path, Step, Wait, Warpgroup
from ..memory.base import Access
from ..memory.state_spaces import each_thread, shared_location
from ..ptx.opcodes import instruction
from ..ptx.operands import Address, Instruction
from ..ptx.types import BOOL, U64, Array
from ..race_detection.clocks import make_stamp
from ..race_detection.patterns import Scope
from ..race_detection.shadow_memory import Kind
from .load_store import SHARED
from .ordering import acquire, release, scope_of

_OWN = "[shared|shared::cta] b64"
_SIZE = 8
_PARITY, _LAGS = 1, 2  # the bits of the key by which waiting threads are grouped
_TRUE, _FALSE = np.ones(WIDTH, BOOL), np.zeros(WIDTH, BOOL)


def find_mbarrier(access: Access, block: Block, offset: int) -> MBarrier:
    barrier = block.mbarriers.get(offset)
    if barrier is None:
        block.shared.locate(access, np.array([offset]), _SIZE, True)
        raise RaceError(
            f"{access.thread(0)} uses shared address {offset:#x} as an mbarrier, but none is initialised there",
            hint="mbarrier.init, and then a barrier, must come first",
        )
    barrier.check_initialised_for(access.group.vector_clocks, access.lanes)
    return barrier


def mbarriers_at(access: Access, address: Address, own_only: bool = False) -> Iterator[tuple[MBarrier, Lanes]]:
    """Each mbarrier that these threads name, with the threads that name it."""
    for value, lanes in access.lanes.split_by(address.read(access.group.registers)):
        part = access.part(lanes)
        block, offset = shared_location(part, address.space, value)
        if own_only and block is not access.group.block:
            raise BoundsError("this instruction cannot use another block's mbarrier")
        yield find_mbarrier(part, block, offset), lanes


@instruction(f"mbarrier init {_OWN}")
def initialise(ins: Instruction) -> Step:
    location, count = ins.expect(2)
    (space, address), read_count, line = ins.address(location), ins.reader(count, "u32"), ins.line

    def step(group: Warpgroup, lanes: Lanes) -> None:
        addresses, counts = address(group.registers), read_count(group.registers)
        for value, together in lanes.split_by(addresses):
            thread, access = next(each_thread(Access(group, together, line)))
            if not 1 <= counts[thread] <= MBARRIER_LIMIT:
                raise BackendError(f"an mbarrier expects 1 to {MBARRIER_LIMIT} arrivals, not {counts[thread]}")
            block, offset = shared_location(access, space, value)
            touch = access.touch(block.shared.locate(access, np.array([offset]), _SIZE, True), _SIZE, "writes")
            block.shared.shadow.note(Kind.WRITE, touch, make_stamp(1, group.clocks.live_mbarrier, line))
            block.mbarriers[offset] = MBarrier(group.clocks, block.rank, offset, int(counts[thread]), access.stamps())

    return step


@instruction(f"mbarrier inval {_OWN}")
def invalidate(ins: Instruction) -> Step:
    address, line = ins.address(*ins.expect(1)), ins.line

    def step(group: Warpgroup, lanes: Lanes) -> None:
        for barrier, together in mbarriers_at(Access(group, lanes, line), address, own_only=True):
            if barrier.late_copies:
                raise RaceError(f"{barrier.name} is invalidated while a bulk load that signals it is in flight")
            for commit in barrier.late_commits:
                raise RaceError(f"{barrier.name} is invalidated before the commit at PTX line {commit.line} arrives")
            del group.block.mbarriers[barrier.offset]
            stamp = group.vector_clocks.stamps(together, line)[:1]
            group.block.shared.shadow.restamp(np.array([barrier.offset // _SIZE]), _SIZE, stamp)

    return step


def _release_to_peer(group: Warpgroup, lanes: Lanes, barrier: MBarrier, scope: Scope, is_relaxed: bool) -> None:
    """Stores need cluster scope. Without it an arrival still frees what was read, as CUTLASS's pipelines assume."""
    release(group, lanes, released := group.clocks.blank(), Scope.BLOCK, is_relaxed)
    barrier.gathered.merge_all_but_stores(released, group.clocks)
    if scope is Scope.CLUSTER:
        barrier.gathered_from_peers = barrier.gathered_from_peers or group.clocks.blank()
        release(group, lanes, barrier.gathered_from_peers, scope, is_relaxed)


@instruction(f"mbarrier arrive|arrive_drop [expect_tx|noComplete] [release|relaxed] [cta|cluster] [{SHARED}] b64")
def arrive(ins: Instruction) -> Step:
    op, line, scope = ins.opcode, ins.line, scope_of(ins.opcode, Scope.BLOCK)
    expects, drops, is_relaxed = "expect_tx" in op, "arrive_drop" in op, "relaxed" in op
    state, location, amount = ins.expect(3) if expects else ins.expect(2, 1)
    d, address, read_amount = ins.destination(state, "b64"), ins.address(location), ins.reader(amount or "1", "u32")

    def step(group: Warpgroup, lanes: Lanes) -> None:
        amounts = read_amount(group.registers)
        for barrier, together in mbarriers_at(Access(group, lanes, line), address):
            if state != "_":
                group.write(d, np.full(WIDTH, barrier.phase, U64), together)
            total = int(together.select(amounts).sum())
            if barrier.location[0] == group.block.rank:
                release(group, together, barrier.gathered, Scope.BLOCK, is_relaxed)
            else:
                _release_to_peer(group, together, barrier, scope, is_relaxed)
            if expects:
                barrier.expect_bytes(total)
            barrier.arrive(together.count if expects else total, drops)
        group.block.cluster.arrivals += 1

    return step


@instruction(f"mbarrier expect_tx|complete_tx [relaxed] [cta|cluster] [{SHARED}] b64")
def count_bytes(ins: Instruction) -> Step:
    location, amount = ins.expect(2)
    address, read_amount, line = ins.address(location), ins.reader(amount, "u32"), ins.line
    sign = 1 if "expect_tx" in ins.opcode else -1

    def step(group: Warpgroup, lanes: Lanes) -> None:
        for barrier, together in mbarriers_at(Access(group, lanes, line), address):
            barrier.expect_bytes(sign * int(together.select(read_amount(group.registers)).sum()))

    return step


@instruction(f"mbarrier try_wait|test_wait [parity] [acquire|relaxed] [cta|cluster] {_OWN}")
def wait(ins: Instruction) -> Step:
    """Threads block here rather than spin, and only see a failure when nothing else can run."""
    target, location, phase, _time_limit = ins.expect(3, 1)
    d, address, following, line = ins.destination(target, "pred"), ins.address(location), ins.pc + 1, ins.line
    read_phase, is_relaxed = ins.reader(phase, "u32" if "parity" in ins.opcode else "b64"), "relaxed" in ins.opcode
    scope = scope_of(ins.opcode, Scope.BLOCK)

    def wait_for(group: Warpgroup, lanes: Lanes, barrier: MBarrier, parity: int, lags: bool) -> Wait:
        def poll() -> bool:
            if (lags and group.block.cluster.delays_laggards) or not barrier.has_passed(parity):
                return False
            acquire(group, lanes, barrier.published, Scope.BLOCK, is_relaxed)
            if scope is Scope.CLUSTER and barrier.published_from_peers:
                acquire(group, lanes, barrier.published_from_peers, scope, is_relaxed)
            group.write(d, _TRUE, lanes)
            return True

        return Wait(poll, lambda: f"parity {parity} of {barrier.describe()}", lambda: group.write(d, _FALSE, lanes))

    def step(group: Warpgroup, lanes: Lanes) -> list[Path]:
        keys: Array = read_phase(group.registers) & _PARITY
        if group.lagging_warp is not None and group.wgmmas.fenced is None:  # wgmma keeps its warps together
            keys = keys + _LAGS * (group.lagging_warp == WARP_OF_THREAD)
        return [
            Path(following, waiters, wait_for(group, waiters, barrier, key & _PARITY, bool(key & _LAGS)))
            for barrier, together in mbarriers_at(Access(group, lanes, line), address, own_only=True)
            for key, waiters in together.split_by(keys)
        ]

    return step
