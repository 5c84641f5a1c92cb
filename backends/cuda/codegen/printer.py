"""Prints one scheduled grid as a CUDA kernel."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

from tkdsl.backends.cuda.codegen import (
    batches,
    block_scaling,
    checks,
    counters,
    dependent_launch,
    division,
    matmuls,
    online_softmax,
    prints,
    reductions,
    scans,
    sorting,
    tcgen05,
)
from tkdsl.backends.cuda.codegen.emitter import Emitter
from tkdsl.backends.cuda.codegen.encoded import scaled, sparse, tensor_memory
from tkdsl.backends.cuda.codegen.lines import INDENT
from tkdsl.backends.cuda.codegen.memory import (
    gather_scatter,
    gathered_rows,
    loads_stores,
    operand_transforms,
    ordered_adds,
    prefetched_tiles,
    ring_buffers,
    scale_loads,
    signals,
    stepped_pointers,
    tma_store,
    unpacking,
)
from tkdsl.backends.cuda.codegen.tile_scheduler import declare_ticket_ring, init_ticket_ring, print_tile_scheduler
from tkdsl.backends.cuda.launch import plan
from tkdsl.backends.cuda.launch.batches import table_capacity
from tkdsl.errors import Location
from tkdsl.ir.core import Block, Op, Shared, Value
from tkdsl.ir.layouts import WARP, WARPGROUP
from tkdsl.ir.ops import ENDLESS, is_guarded
from tkdsl.ir.ops.scheduled import CONSUMERS, ISSUER, Role, programs_of
from tkdsl.ir.ops.tile_scheduler import scheduler_of
from tkdsl.lowering.gpu.layouts.views import Arranged

_PARAMETER_ORDER = (plan.TensorMap, plan.Pointer, plan.Stride, plan.Scalar)


@dataclass(frozen=True)
class PrintedKernel:
    code: str
    wrappers: dict[str, str]
    launch: plan.Launch
    quoted: dict[str, Location]  # the user's lines, by the comments that quote them


def print_kernel(grid: Op, entry: str, table_bytes: int = 0) -> PrintedKernel:
    """With `table_bytes`, a kernel for batches, whose one parameter is a table of at most that size."""
    out, cluster = Emitter(grid), grid["rasterization"].cluster
    out.block_index = out.names.fresh("own_block", outermost=True) if table_bytes else "blockIdx.x"
    out.line("const int tid = threadIdx.x;")
    if any(op.name == "launch_dependents" for op in grid.body.ops):
        out.line("launch_dependents();")
    if any(op.name in ("mma", "roles") for op in grid.walk()):
        out.line("ON_TARGET;")
        _declare_warpgroup(out)
    ring_buffers.declare_rings(out)
    declare_ticket_ring(out)
    if roles := next((op for op in grid.body.ops if op.name == "roles"), None):
        _roles(out, roles)
    else:
        _program(out, grid.body, grid["threads"])
    parameters = sorted(out.parameters, key=lambda parameter: _PARAMETER_ORDER.index(type(parameter)))
    declarations = ",".join(f"\n{INDENT * 2}{' '.join(out.parameters[parameter])}" for parameter in parameters)
    bounds = f"__launch_bounds__({grid['threads']}, 1)"
    if cluster > 1:
        bounds += f" __cluster_dims__({cluster}, 1, 1)"
    heading = f'extern "C" __global__ void {bounds} {entry}({declarations}) {{'
    sizes = scheduler_of(grid)["iterations"], scheduler_of(grid)["blocks"], grid["threads"], grid["shared_bytes"]
    launch = plan.Launch(entry, *sizes, tuple(parameters), any(op.name == "grid_wait" for op in grid.walk()))
    code = "\n".join([heading, *out.lines, "}\n"])
    if table_bytes:
        launch = replace(launch, capacity=table_capacity(launch, table_bytes), dependent=False)
        code = batches.print_for_batches(out, launch, bounds)
    return PrintedKernel(code, out.wrappers, launch, out.quoted)


def _declare_warpgroup(out: Emitter) -> None:
    out.line("// The shuffle tells ptxas that this is warp-uniform.")
    out.line(f"[[maybe_unused]] const int warpgroup = __shfl_sync(~0u, tid / {WARPGROUP}, 0);")


def _program(out: Emitter, body: Block, threads: int) -> None:
    """Prints one role's program, with its setup and teardown."""
    uses = {op.name for op in body.walk()}
    out.has_async_mma = "mma" in uses
    out.start_thread_offsets()
    if "pingpong_wait" in uses:
        # Each warpgroup waits for its turn at a named barrier of its own, after those of the roles.
        first = max(len(programs_of(out.grid)), 2) + 1 + (out.role.first_thread // WARPGROUP if out.role else 0)
        out.line(f"PingPong<{threads // WARPGROUP}, {first}> pingpong(warpgroup, tid);")
    dependent_launch.declare_flag(out, body)
    with checks.deferring(out, body):
        print_tile_scheduler(out, lambda: _tile(out, body))
    out.point_at(None)
    if "pingpong_wait" in uses:
        # Beside a queue's loaded bounds, no uniform register is left to keep `warpgroup` in until here.
        is_first = f"__all_sync(~0u, tid < {WARPGROUP})" if out.grid["rasterization"].queue else "warpgroup == 0"
        out.line(f"if ({is_first}) pingpong.wait();  // for the last turn, which has been passed on")
    if "send" in uses and any(channel.gathered for channel in out.grid["channels"]):
        out.line("cp_async_commit(); cp_async_wait<0>();")
    if "tma_store" in uses:
        out.line("tma_store_wait_all();")
    frees = "tensor_columns" in out.grid.attributes and out.role and out.role.name == CONSUMERS
    if out.grid["rasterization"].cluster > 1 and out.grid["channels"]:
        signals.drain(out)
        out.line("cluster_sync();  // No block may exit while a peer can still access its shared memory.")
    elif frees:
        counters.barrier(out, out.grid)
    if frees:
        tcgen05.deallocate(out)


def _tile(out: Emitter, body: Block) -> None:
    is_idle_if_odd = "pairs" in out.grid.attributes and out.role and out.role.name == ISSUER
    with out.braces("if (blockIdx.x % 2 == 0)") if is_idle_if_odd else nullcontext():
        _block(out, body)


def _block(out: Emitter, block: Block) -> None:
    for op in block.ops:
        out.take_turn(op.attributes.get("turn", -1))
        out.point_at(None if op.name in ("release", "publish", "yield") else op.location)
        if op.name == "arrange" and isinstance(op.result.type, Shared):
            out.variables[op.result] = out.variables[op.operands[0]]
        elif op.name not in ("yield", "tile_scheduler", "launch_dependents"):
            _PRINTERS.get(op.name, Emitter.define)(out, op)


def _roles(out: Emitter, op: Op) -> None:
    roles: dict[str, Role] = {role.name: role for role in op["roles"]}
    out.line("")
    if ISSUER in roles:
        tcgen05.allocate(out)
    with out.braces("if (tid == 0)"):
        signals.init_barriers(out)
        init_ticket_ring(out)
        out.line("fence_async_proxy();")
        if out.grid["rasterization"].cluster > 1:
            out.line("fence_mbarrier_init();")
    out.line("cluster_sync();" if out.grid["rasterization"].cluster > 1 else "__syncthreads();")
    if ISSUER in roles:
        tcgen05.declare_address(out)
    out.line("")
    groups = [list(x) for _, x in itertools.groupby(programs_of(out.grid), lambda x: x[0].first_thread // WARPGROUP)]
    for i, programs in enumerate(groups):
        role, names = programs[0][0], " and ".join(role.name for role, _ in programs)
        first, count = role.first_thread // WARPGROUP, role.threads // WARPGROUP
        test = f"warpgroup == {first}" if count <= 1 else f"{first} <= warpgroup && warpgroup < {first + count}"
        with out.braces(_branch(test, i, len(groups))):
            out.lines[-1] += f"  // {names}"
            out.line(f"setmaxnreg_{'inc' if role.computes else 'dec'}<{role.registers}>();")
            for j, (role, region) in enumerate(programs):  # The roles of one warpgroup resize their registers together.
                test = f"__shfl_sync(~0u, tid, 0) < {role.first_thread + role.threads}"
                with out.braces(_branch(test, j, len(programs))) if programs[1:] else nullcontext():
                    out.role, out.named_barrier = role, len(roles) - list(roles).index(role.name)
                    _role(out, role, region)


def _branch(test: str, i: int, count: int) -> str:
    return "else" if i == count - 1 else f"else if ({test})" if i else f"if ({test})"


def _role(out: Emitter, role: Role, program: Block) -> None:
    if role.active == 1 and "tensor_columns" in out.grid.attributes:
        out.line(f"if (tid >= {role.first_thread + WARP} || !elect_one()) return;")
    elif role.active < role.threads:
        out.line(f"if (tid >= {role.first_thread + role.active}) return;")
    if role.active > 1 and any(op.name == "send" for op in program.walk()):
        out.line(f"[[maybe_unused]] const bool is_first_warp = __shfl_sync(~0u, tid, 0) == {role.first_thread};")
    if role.computes and role.first_thread:  # Layouts number a consumer's threads from 0.
        out.line(f"const int tid = threadIdx.x - {role.first_thread};")
        _declare_warpgroup(out)
    _program(out, program, role.threads)


def _parallel_copy(out: Emitter, targets: Sequence[Value], values: Sequence[Value]) -> None:
    """A parallel copy: a value that lives in another target's variable is saved to a temporary first."""
    variables = [out.variables[target] for target in targets]
    for target, value in (pair for pair in zip(targets, values) if pair[0] in out.packed):
        out.pack(out.variables[target], value)
    pending, aside = zip(variables, targets, values), []
    for variable, target, value in pending:
        if out.variables.get(value) == variable or target in out.packed:
            continue
        source = Arranged.of(value).source
        mentions = source.producer.symbols() if source.producer and source.producer.name in ("index", "iota") else []
        if any(out.variables.get(read) in variables for read in (source, *mentions)):
            copy = Value(value.type)
            out.assign(out.declare(copy, f"{variable}_next"), value)
            value = copy
        aside.append((variable, value))
    for variable, value in aside:
        out.assign(variable, value)


def _for(out: Emitter, op: Op) -> None:
    words = prefetched_tiles.declare_words(out, op)
    plain = [i for i, carried in enumerate(op.carried) if carried not in words]
    for initial, carried, result in ((op.operands[i], op.carried[i], op.results[i]) for i in plain):
        out.point_at(initial.producer.location if initial.producer else None)
        variable = out.in_words(initial) if carried in out.packed else out.materialise(initial, carried.name)
        out.variables[carried] = out.variables[result] = variable
    gathered_rows.hoist_before(out, op)
    axis = op.axes[0]
    out.point_at(op.location)
    stepped_pointers.declare_pointers(out, op)
    scale_loads.hoist_before(out, op)
    with out.names.scope():
        (type, name), start, stop = out.position(axis), out.size(axis.range.start), out.size(axis.range.stop)
        advance = f"++{name}" if axis.range.step == 1 else f"{name} += {axis.range.step}"
        tests = [] if axis.range.stop == ENDLESS else [f"{name} < {stop}"]
        if is_guarded(op):
            tests.append(out.variables[op.carried[0]])
        with out.braces(f"ROLLED for ({type} {name} = {start}; {' && '.join(tests)}; {advance})"):
            prefetched_tiles.unpack_words(out, words)
            _block(out, op.body)
            out.point_at(None)
            prefetched_tiles.pass_words_on(out, words)
            _parallel_copy(out, [op.carried[i] for i in plain], [op.body.yielded[i] for i in plain])


def _if(out: Emitter, op: Op) -> None:
    for result in op.results:
        out.declare(result)
    for heading, region in zip((f"if ({out.element(op.operands[0])})", "else"), op.regions):
        if heading != "else" or op.results or region.ops[:-1]:
            with out.braces(heading):
                _block(out, region)
                _parallel_copy(out, op.results, region.yielded)


def _mma(out: Emitter, op: Op) -> None:
    if not op.extras:
        return matmuls.mma(out, op)
    accumulator = matmuls.accumulator_of(out, op)
    if op.name == "mma":
        return sparse.wgmma(out, op, matmuls.Partition(op), accumulator)
    if not op.accumulator:
        out.assign(accumulator, op.result, lambda i: "0")
    multiply = scaled.mma_sync if op.extras[1:] else sparse.mma_sync
    return multiply(out, op, matmuls.Partition(op), accumulator)


_PRINTERS: dict[str, Callable[[Emitter, Op], None]] = {
    "for": _for,
    "if": _if,
    "load": scale_loads.load,
    "store": loads_stores.load_or_store,
    "store_shared": operand_transforms.store_shared,
    "load_shared": operand_transforms.load_shared,
    "transform": operand_transforms.transform,
    "gather": gather_scatter.gather,
    "take": gather_scatter.take,
    "shuffle": gather_scatter.shuffle,
    "scatter": gather_scatter.scatter,
    "unpack": unpacking.unpack,
    "bitonic": sorting.bitonic,
    "scan_chunks": scans.scan_chunks,
    "join_chunks": scans.join_chunks,
    "expect": checks.expect,
    "print": prints.print_scalars,
    "send": ring_buffers.send,
    "prefetch": ring_buffers.prefetch,
    "grid_wait": lambda out, op: dependent_launch.grid_wait(out, lambda: _block(out, op.body)),
    "copy": ring_buffers.copy,
    "copy_commit": lambda out, op: out.line("cp_async_commit();"),
    "copy_wait": lambda out, op: out.line(f"cp_async_wait<{op['pending']}>();"),
    "receive": ring_buffers.receive,
    "recall": ring_buffers.receive,
    "tma_store": tma_store.tma_store,
    "all_gather": reductions.all_gather,
    "alloc_shared": loads_stores.alloc_shared,
    "across_lanes": reductions.across_lanes,
    "per_thread": reductions.per_thread,
    "quotient": division.quotient,
    "rescale": online_softmax.rescale,
    "scaled_add": block_scaling.scaled_add,
    "exponent": online_softmax.exponent,
    "pingpong_wait": lambda out, op: out.line("pingpong.wait();"),
    "pingpong_arrive": lambda out, op: out.line("pingpong.arrive();"),
    "acquire": signals.acquire,
    "publish": signals.publish,
    "release": signals.release,
    "tensor_mma": tensor_memory.tensor_mma,
    "stage_extras": tensor_memory.stage_extras,
    "stage_widened": tensor_memory.stage_widened,
    "take_signs": tensor_memory.take_signs,
    "read_slot": tcgen05.read_slot,
    "write_slot": tcgen05.write_slot,
    "rescale_slot": tcgen05.rescale_slot,
    "rescale_rows": tcgen05.rescale_rows,
    "warp_mma": _mma,
    "reduce": reductions.reduce,
    "partial": reductions.reduce,
    "dot": matmuls.dot,
    "mma": _mma,
    "mma_wait": matmuls.mma_wait,
    "barrier": counters.barrier,
    "fetch_add": counters.read_counter,
    "await": counters.read_counter,
    "await_count": counters.await_count,
    "signal": counters.signal,
    "stage": signals.stage,
    "tma_add": ordered_adds.tma_add,
    "fence": lambda out, op: out.line("fence_async_proxy();"),
}
