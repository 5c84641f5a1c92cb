"""A whole kernel as one CUDA source file, with the plan to launch it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, cast

from tkdsl.backends.cuda import summary
from tkdsl.backends.cuda.cliffs import warn_of_cliff
from tkdsl.backends.cuda.codegen.names import comment, identifier
from tkdsl.backends.cuda.codegen.prelude import prelude_for
from tkdsl.backends.cuda.codegen.printer import print_kernel
from tkdsl.backends.cuda.launch.batches import require_batchable
from tkdsl.backends.cuda.launch.plan import Launch
from tkdsl.backends.cuda.prediction import predict
from tkdsl.backends.cuda.toolchain import nvrtc
from tkdsl.errors import BackendError, Location
from tkdsl.ir.assumptions import Assumptions
from tkdsl.ir.core import Function, Op
from tkdsl.lowering.gpu.scheduler.fallback import GridLowering, Lowering, Verdict
from tkdsl.lowering.gpu.scheduler.search import Candidate
from tkdsl.lowering.gpu.targets import Machine
from tkdsl.lowering.pass_manager import room_for_passes
from tkdsl.lowering.performance_warnings import note_performance_warning
from tkdsl.lowering.schedule import Pins, Schedule

RUNNERS_UP = 5
REMEMBERED_CALLS = 8192  # choices of schedule, for each variant


@dataclass(frozen=True)
class Module:
    """The source has a kernel for each of a grid's alternative schedules. The rest describes one call's choice."""

    function: Function  # scheduled
    assumptions: Assumptions
    machine: Machine
    candidates: Sequence[Sequence[Candidate]]  # for each grid: the choice, then its runners-up
    launches: dict[Op, Launch]
    source: str = ""
    quoted: Mapping[str, Location] = field(default_factory=dict)
    versions: Versions | None = None

    def at(self, sizes: Mapping[Any, Any] | None) -> Module:
        """The module as a call of these sizes starts it. Without sizes, as best suits its whole class."""
        return self.versions.at(sizes) if self.versions else self

    @property
    def kernels(self) -> list[Launch]:
        """All that are in the source."""
        return [*(self.versions.whole if self.versions else self).launches.values()]

    @property
    def arch(self) -> str:
        return self.machine.arch

    @property
    def schedules(self) -> list[Schedule]:
        return [candidates[0].schedule for candidates in self.candidates]

    def predicted_seconds(self) -> float:
        """At the sizes of the call that it was built for."""
        return predict(self).seconds

    def origin(self, line: int) -> Location | None:
        """The user's line that a line of the source was printed for."""
        above = (text.strip() for text in reversed(self.source.splitlines()[:line]))
        return next((self.quoted[text] for text in above if text in self.quoted), None)

    @property
    def binary(self) -> nvrtc.Binary:
        """Python 3.11's `cached_property` would hold one lock for all modules, while another compile has its turn."""
        if "_binary" not in vars(self):
            vars(self)["_binary"] = self._assemble()
        return cast(nvrtc.Binary, vars(self)["_binary"])

    def _assemble(self) -> nvrtc.Binary:
        if self.versions:
            return self.versions.whole.binary
        try:
            return nvrtc.compile_source(self.source, self.function.name, self.arch)
        except BackendError as error:
            error.location = self.function.location if nvrtc.is_available() else None
            raise

    @property
    def verdicts(self) -> list[Verdict]:
        """What ptxas says of each grid."""
        usage, diagnostics = self.binary.usage, "\n".join(self.binary.diagnostics)
        return [Verdict(usage[x.entry].spill_bytes, f"'{x.entry}'" in diagnostics) for x in self.launches.values()]


class Versions:
    """Chooses among the alternative schedules of a module. `whole` has all their launches."""

    def __init__(self, whole: Module, lowering: Lowering) -> None:
        self.whole, self.lowering = whole, lowering
        self._chosen = lru_cache(REMEMBERED_CALLS)(lambda sizes: lowering.chosen(dict(sizes)))
        self._modules: dict[tuple[GridLowering, ...], Module] = {}

    def at(self, sizes: Mapping[Any, Any] | None) -> Module:
        whole, lowering = self.whole, self.lowering
        chosen = lowering.general()
        if sizes is not None:
            chosen = self._chosen(tuple((x, int(sizes.get(x, n))) for x, n in whole.assumptions.known.items()))
        if chosen not in self._modules:
            function = lowering.joined(chosen)
            candidates = [whole.candidates[lowering.every().index(grid)] for grid in chosen]
            launches = {grid: whole.launches[grid] for grid in function.grids()}
            self._modules[chosen] = replace(
                whole, function=function, candidates=candidates, launches=launches, versions=self
            )
        return self._modules[chosen]


@room_for_passes()
def generate(
    function: Function, assumptions: Assumptions, machine: Machine, pins: Pins, table_bytes: int = 0
) -> Module:
    """If NVRTC is available, a schedule that ptxas spills or serialises is replaced by another.

    With `table_bytes`, each kernel runs a batch of calls, unless `NotBatchable` is raised.
    """
    lowering = Lowering(replace(function, in_batches=bool(table_bytes)), assumptions, machine, pins)
    if table_bytes:
        lowering.alternatives.clear()
    assembled: dict[tuple[Op, ...], Module] = {}

    def printed(lowered: Function) -> Module:
        if (grids := tuple(lowered.grids())) not in assembled:
            candidates = [grid.best(1 + RUNNERS_UP) for grid in lowering.every()]
            assembled[grids] = print_module(lowered, assumptions, machine, candidates, table_bytes)
        return assembled[grids]

    can_assemble = nvrtc.is_available()
    lowering.run((lambda lowered: printed(lowered).verdicts) if can_assemble else None)
    module = printed(lowering.joined(lowering.every()))
    if lowering.alternatives:
        module = Versions(module, lowering).at(assumptions.known)
    warn_of_cliff(predict(module), function, module.function.notes, assumptions, machine)
    for grid, (spilled, serialised) in zip(module.launches, module.verdicts if can_assemble else ()):
        if spilled or serialised:
            fault = f"spills {spilled} bytes of registers per thread" if spilled else "has its MMAs serialised"
            hint = "use smaller tiles, or keep fewer of them alive at once"
            note_performance_warning(f"this grid {fault}", grid.location, hint)
    return module


def print_module(
    function: Function,
    assumptions: Assumptions,
    machine: Machine,
    candidates: Sequence[Sequence[Candidate]],
    table_bytes: int = 0,
) -> Module:
    if table_bytes:
        require_batchable(function)
    grids, arch = function.grids(), machine.arch
    stem = f"{identifier(function.name)}_kernel"
    kernels = [print_kernel(grid, f"{stem}_{i}" if grids[1:] else stem, table_bytes) for i, grid in enumerate(grids)]
    module = Module(function, assumptions, machine, candidates, {g: k.launch for g, k in zip(grids, kernels)})
    header = [summary.signature(function), f"Generated by tkdsl. Build with `nvcc -arch={arch} -cubin`.", "", "Assumes"]
    header += [f"  {assumption}" for assumption in summary.assumed(function, assumptions)]
    for (grid, launch), schedule in zip(module.launches.items(), module.schedules):
        header += ["", *summary.describe_launch(grid, launch, schedule)]
    code = "\n".join(kernel.code for kernel in kernels)
    wrappers = {name: text for kernel in kernels for name, text in kernel.wrappers.items()}
    source = "\n".join([*map(comment, header), "", prelude_for(code, wrappers.values()), code])
    return replace(module, source=source, quoted={text: at for kernel in kernels for text, at in kernel.quoted.items()})
