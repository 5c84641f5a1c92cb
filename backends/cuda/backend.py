"""The `cuda` and `sim` back ends: one module and one launch plan, started on a GPU or on the simulator."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tkdsl.backends.cuda.codegen.checks import failed_check
from tkdsl.backends.cuda.launch import batches, driver, launcher
from tkdsl.backends.cuda.launch.devices import describe_device
from tkdsl.backends.cuda.launch.graphs import RecordedCall, Replayer
from tkdsl.backends.cuda.launch.plan import Bound, BoundTensorMap, HostProgram, Launch
from tkdsl.backends.cuda.module import Module, generate
from tkdsl.backends.cuda.toolchain import nvrtc
from tkdsl.backends.graphs import Gpu, Places, Player
from tkdsl.backends.interface import Batch, Call, Executable, Reserve, View
from tkdsl.errors import ArgumentError, BackendError, Error
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Function, Op
from tkdsl.ir.ops.checks import failure
from tkdsl.lowering.gpu.scheduler.fallback import Lowering
from tkdsl.lowering.gpu.targets import Machine, find_machine
from tkdsl.lowering.schedule import Pins


class GpuBackend:
    arch: str | None
    pins: Pins

    @property
    def target(self) -> str | None:
        return self.arch

    def layout_facts(self, view: View) -> tuple[int | None, bool]:
        return view.contiguous_axis(), view.is_aligned()

    def shortlist(self, function: Function, assumptions: Assumptions, count: int) -> list[Pins]:
        return Lowering(function, assumptions, self.machine(), self.pins).shortlist(count)

    def machine(self) -> Machine:
        raise NotImplementedError


@dataclass(frozen=True)
class Cuda(GpuBackend):
    arch: str | None = None  # by default, that of the arrays' device, or else of the current one
    pins: Pins = ()
    device: int | None = field(default=None, compare=False)  # A variant is scheduled for the first device to call it.
    on_device = True

    def __post_init__(self) -> None:
        if self.arch is not None:
            find_machine(self.arch)
        driver.require_gpu()

    def for_device(self, device: int) -> Cuda:
        return replace(self, arch=self._arch_for(device), device=device)

    def _arch_for(self, device: int) -> str:
        try:
            return self.arch or find_machine(launcher.device_arch(device)).arch
        except ArgumentError as error:
            raise BackendError(f"cannot run on this GPU: {error.message}", hint=error.hint) from None

    def build(self, function: Function, assumptions: Assumptions) -> Executable:
        return launcher.GpuExecutable(generate(function, assumptions, self.machine(), self.pins))

    def build_for_batches(self, function: Function, assumptions: Assumptions) -> Executable:
        is_old = driver.version() < 12010 or nvrtc.version() == "12.0"
        limit = batches.OLD_PARAMETER_BYTES if is_old else batches.PARAMETER_BYTES
        return launcher.GpuExecutable(generate(function, assumptions, self.machine(), self.pins, limit))

    def graph_step(self, executable: launcher.GpuExecutable, call: Call) -> RecordedCall:
        return RecordedCall(executable, call)

    def graph_player(self, steps: Sequence[RecordedCall], places: Places, buffers: int, gpu: Gpu) -> Player:
        return Replayer(steps, places, gpu).run

    def machine(self) -> Machine:
        device = driver.current_device() if self.device is None else self.device
        return describe_device(device, self._arch_for(device), (pin.cluster for pin in self.pins if pin.cluster))


@dataclass(frozen=True)
class Simulated(GpuBackend):
    arch: str
    pins: Pins = ()
    on_device = False

    def __post_init__(self) -> None:
        find_machine(self.arch)

    def machine(self) -> Machine:
        return find_machine(self.arch)

    def build(self, function: Function, assumptions: Assumptions) -> Executable:
        return simulate(generate(function, assumptions, self.machine(), self.pins))

    def build_for_batches(self, function: Function, assumptions: Assumptions) -> Executable:
        return SimulatedBatches(generate(function, assumptions, self.machine(), self.pins, batches.PARAMETER_BYTES))


@dataclass
class SimulatedBatches:
    module: Module

    def __call__(self, call: Call, /) -> list[View]:
        raise NotImplementedError("it runs only batches")

    def batch(self, calls: Sequence[Call]) -> Batch:
        from tkdsl.backends import sim

        module = self.module
        host = batches.BatchedHost(module.function, module.launches, calls)

        def run(slots: Any, reserve: Reserve) -> None:
            for step in host.steps(slots, reserve):
                if isinstance(step, View):
                    step.numpy().fill(0)
                else:
                    table = sim.Struct(step.table, {offset: view.numpy() for offset, view in step.pointers()})
                    _start(module, module.launches, None, step.launch, step.blocks, [table])

        return run


def _start(
    module: Module, launches: Mapping[Op, Launch], stream: Any, launch: Launch, blocks: int, arguments: list[Any]
) -> None:
    from tkdsl.backends import sim

    def simulated(argument: Bound) -> Any:
        if isinstance(argument, BoundTensorMap):
            return sim.TensorMap(argument.view.numpy(), argument.box, argument.swizzle)
        return argument.numpy() if isinstance(argument, View) else argument

    ptx, shape = module.binary.ptx, ((blocks, 1, 1), (launch.threads, 1, 1))
    registers = module.binary.usage[launch.entry].registers
    try:
        values = list(map(simulated, arguments))
        options: dict[str, Any] = {"registers": registers, "stream": stream, "dependent": launch.dependent}
        sim.launch(ptx, launch.entry, *shape, values, launch.shared_bytes, **options)
    except Error as error:
        grid = next(grid for grid, other in launches.items() if other.entry == launch.entry)
        if check := failed_check(error, grid, ptx):
            raise failure(check) from None
        origins = (module.origin(site.line) for site in error.sites)
        error.location = next(filter(None, origins), error.location)
        raise


def simulate(module: Module) -> Executable:
    from tkdsl.backends import sim

    _ = module.binary  # so that building reports what NVRTC refuses

    def clear(counters: View) -> None:
        counters.numpy().fill(0)

    def run(call: Call) -> list[View]:
        version = module.at(call.sizes)
        function, launches = version.function, version.launches
        stream = sim.Stream() if any(launch.dependent for launch in launches.values()) else None
        return HostProgram(function, launches, call, partial(_start, module, launches, stream), clear).results()

    return run
