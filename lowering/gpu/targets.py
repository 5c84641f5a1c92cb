"""The GPUs that tkdsl compiles for, each described by one card."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tkdsl.errors import ArgumentError
from tkdsl.lowering.chip import HOPPER, Chip, Rates
from tkdsl.lowering.gpu.mma.instructions import MMA_SYNC, WGMMA, MmaInstruction

BEST_MATMUL = 0.9  # of the tensor cores' cycles: the share that a large matmul keeps them busy for
HEAD_BYTES = 2 * (64 + 2 * 2 * 16)  # for each column of a head: an MMA's 64 rows, and two stages of two thin tiles
SCALAR_MATMUL = 0.6  # of the instructions of a float32 matmul: the share that are multiply-adds


@dataclass(frozen=True)
class Machine:
    """Rates are for one SM and one cycle, unless their name says otherwise."""

    arch: str  # as the CUDA compiler spells it
    card: str
    multiprocessors: int
    shared_bytes: int  # for one block; an SM has 1 KiB more
    gigahertz: float  # under the load of the tensor cores; the model counts these cycles
    tensor_flops: int  # of 16-bit operands into float32, by its best instruction
    dram_bytes_per_second: float
    l2_bytes: int
    source: str  # of the figures above
    float8: bool = True
    scaled_rate: float = 0  # of its block-scaled MMAs, if it has any, over that of plain ones, for each byte
    tma: bool = False  # and with it, a producer warpgroup
    multicast: bool = False
    mma: MmaInstruction = MMA_SYNC  # for accumulators in registers
    mma_slowdown: float = 1  # how much slower that is than the best instruction
    tensor_memory: bool = False  # and with it, `tcgen05`
    paired_floats: bool = False  # `.f32x2` arithmetic, and maxima of three
    dependent_launch: bool = False
    boost: float = 1  # how much faster the clock is without that load
    best_reads: float = 1  # how much faster than a copy a kernel that only reads DRAM has been measured to be

    # The CUDA programming guide's limits and throughputs.
    registers: int = 65536
    most_threads: int = 1024
    lanes: int = 128
    special_lanes: int = 16
    shared_rate: int = 128
    sms_per_gpc: int = 18  # at most; a cluster lies within one GPC
    known_clusters: tuple[tuple[int, int], ...] = ()  # a cluster's size, and how many the driver says run at once

    # Assumed: `benchmarks/gpu.py` measures these, and `benchmarks/gpu_fit.py` fits them. Latencies are in cycles.
    l2_rate: float = 40
    load_latency: float = 700
    launch_seconds: float = 2e-6
    barrier_cycles: float = 100
    mma_latency: float = 60
    handover_cycles: float = 150  # from a signal on a slot of tensor memory until the other role has started on it
    allocation_cycles: float = 300  # to allocate tensor memory, and to free it
    tensor_memory_rate: float = 256  # bytes to or from registers
    iteration_instructions: float = 50  # a warpgroup's counters, descriptors and barriers
    block_cycles: float = 200  # to launch one warpgroup
    pipeline_cycles: float = 1500  # to initialise mbarriers and fetch tensor maps, with no other block to hide it
    cluster_cost: float = 0.01  # of the time, for each block that another has to keep pace with
    imperfect_overlap: float = 0.06  # of the time that the units other than the busiest take
    crowded_mmas: float = 0.17  # of the scalar work beside MMAs, which draws on the same registers and power
    unordered_warpgroups: float = 0.05  # of their ALU work, which collides without ping-pong
    skipped_rescalings: float = 0.02  # of the ordinary work in a long loop

    def __hash__(self) -> int:
        """A search keys thousands of prices by the machine, and these fields tell most machines apart."""
        return hash((self.arch, self.multiprocessors))

    @property
    def chip(self) -> Chip:
        cycles = self.multiprocessors * self.gigahertz * self.boost * 1e9
        rates = Rates(
            memory=self.dram_bytes_per_second,
            cache=self.l2_rate * cycles / self.boost,
            arithmetic=self.lanes * cycles,
            special=self.special_lanes * cycles,
            matmul=SCALAR_MATMUL * self.lanes * cycles,
            tensor_cores=self.flops_per_second / 2 / BEST_MATMUL,
            launch_seconds=self.launch_seconds + self.load_latency / self.gigahertz / 1e9,
            iteration_seconds=self.barrier_cycles / self.gigahertz / 1e9,
        )
        chip = replace(HOPPER, workers=self.multiprocessors, cache_bytes=self.l2_bytes // 2, rates=rates)
        deepest = min(chip.deepest_head, self.shared_bytes // HEAD_BYTES)
        chip = replace(
            chip, deepest_head=deepest, shared_bytes=self.shared_bytes, sums_float8_in_full=self.tensor_memory
        )
        return replace(chip, longest_shared_row=1 << 16) if self.tma else chip

    @property
    def flops_per_second(self) -> float:
        """Of the best matmuls."""
        return BEST_MATMUL * self.tensor_flops * self.multiprocessors * self.gigahertz * 1e9

    @property
    def launch_overlap_seconds(self) -> float:
        """What a dependent launch saves: half of the microsecond that it was measured to save between empty kernels."""
        return 0.5e-6 if self.dependent_launch else 0

    def resident_blocks(self, cluster: int) -> int:
        """How many blocks run at once in whole clusters, one to an SM. Without a driver, GPCs are taken to be full."""
        full, rest = divmod(self.multiprocessors, self.sms_per_gpc)
        estimated = full * (self.sms_per_gpc // cluster) + rest // cluster
        return dict(self.known_clusters).get(cluster, estimated) * cluster

    def registers_per_thread(self, threads: int) -> int:
        return min(self.registers // threads // 8 * 8, 255)


_KIB, _MIB = 1 << 10, 1 << 20
_NOMINAL = "the card's nominal specification"
_MEASURED = "published measurements of an H100: 808 TFLOP/s in bfloat16, and 3.0 TB/s"
_BLACKWELL = f"{_NOMINAL}, at the clock that gives the best published rate, 1,613 TFLOP/s in bfloat16"

# fmt: off
MACHINES = {
    "sm_80": Machine("sm_80", "A100 80GB", 108, 163 * _KIB, 1.41, 2048, 2.04e12, 40 * _MIB, _NOMINAL,
                     float8=False, lanes=64),
    "sm_86": Machine("sm_86", "RTX 3090", 82, 99 * _KIB, 1.70, 512, 0.94e12, 6 * _MIB, _NOMINAL, float8=False),
    "sm_89": Machine("sm_89", "RTX 4090", 128, 99 * _KIB, 2.52, 512, 1.01e12, 72 * _MIB, _NOMINAL),
    "sm_90a": Machine("sm_90a", "H100 SXM", 132, 227 * _KIB, 1.66, 4096, 3.0e12, 50 * _MIB, _MEASURED,
                      tma=True, multicast=True, mma=WGMMA, dependent_launch=True, boost=1.98 / 1.66,
                      best_reads=3.24 / 3.0),
    # `setmaxnreg` and `tcgen05` need the "a". The rate of L2 is fitted to a published matmul.
    "sm_100": Machine("sm_100a", "B200", 148, 227 * _KIB, 1.48, 8192, 7.7e12, 64 * _MIB, _BLACKWELL,
                      tma=True, multicast=True, dependent_launch=True, mma_slowdown=4, tensor_memory=True,
                      paired_floats=True, scaled_rate=1, boost=1.86 / 1.48, l2_rate=58),
    # GeForce cards halve the rate of sums in float32, but not with block scales: an RTX 5060 Ti was measured at 102
    # TFLOP/s in fp8, and 202 in MXFP8 (https://github.com/flashinfer-ai/flashinfer/issues/3628).
    "sm_120": Machine("sm_120a", "RTX 5090", 170, 99 * _KIB, 2.41, 512, 1.79e12, 96 * _MIB, _NOMINAL,
                      scaled_rate=2, tma=True, dependent_launch=True),
}
# fmt: on


def canonical_target(target: str) -> str:
    """`sm_100` and `sm_100a` name one target. Any other name, such as `cpu`, stays as it is."""
    return MACHINES[target].arch if target in MACHINES else target


def find_machine(arch: str) -> Machine:
    found = next((machine for name, machine in MACHINES.items() if arch in (name, machine.arch)), None)
    if found is None:
        raise ArgumentError(f"the architecture {arch!r} is not supported", hint=f"use one of {', '.join(MACHINES)}")
    return found


# A producer's registers per thread: the minimum, and enough for a tile scheduler, for copying, and for gathering.
LEAN_PRODUCER, ROOMY_PRODUCER, COPYING_PRODUCER, GATHERING_PRODUCER = 24, 40, 56, 104
RESCALER = 64  # for a piece of a row, beside a tile scheduler


def _registers_at_entry(warpgroups: int) -> int:
    """Registers per thread at launch. If the roles averaged more, `setmaxnreg.inc` would wait forever."""
    return min(512 // warpgroups // 8 * 8, 240)


def _pool(warpgroups: int, issuers: int) -> int:
    """The registers of one thread from each warpgroup, without those of any that only issue MMAs."""
    return (warpgroups + issuers) * _registers_at_entry(warpgroups + issuers) - issuers * ROOMY_PRODUCER


def consumer_registers(consumers: int, producer: int, producers: int = 1, issuers: int = 0) -> int:
    """The registers of a consumer thread, given the warpgroups of each kind and a producer thread's registers."""
    return min((_pool(consumers + producers, issuers) - producers * producer) // consumers // 8 * 8, 240)


def registers_beside_rescalers(consumers: int, producer: int = ROOMY_PRODUCER) -> int:
    return consumer_registers(consumers, (producer + RESCALER) // 2, producers=2)


def producer_registers(consumers: int, each: int, producers: int = 1, issuers: int = 0) -> int:
    left = _pool(consumers + producers, issuers) - consumers * each
    return min(left // producers // 8 * 8, _registers_at_entry(consumers + producers + issuers), 168)
