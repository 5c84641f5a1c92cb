"""What the compiler decided for one variant."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from tkdsl.backends.cuda import nvrtc, summary
from tkdsl.backends.cuda.module import Module


class Report:
    """`str(report)` is for people, and `report.to_dict()` for JSON. Register counts come from ptxas, if it is there."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._binary = module.binary if nvrtc.is_available() else None

    def __str__(self) -> str:
        module = self._module
        lines = [f"{summary.signature(module.function)}, for {module.arch}", "", "Assumes"]
        lines += [f"  {assumption}" for assumption in summary.assumed(module.function, module.assumptions)]
        lines += [line for note in module.function.notes for line in ("", str(note))]
        for (grid, launch), schedule in zip(module.launches.items(), module.schedules):
            lines += ["", *summary.describe_launch(grid, launch, schedule)]
            if usage := self._binary and self._binary.usage[launch.entry]:
                lines.append(f"  ptxas     {usage.registers} registers at entry, {usage.spill_bytes} bytes spilled")
        return "\n".join([*lines, *(self._binary.diagnostics if self._binary else ())])

    def to_dict(self) -> dict[str, Any]:
        module = self._module
        launches = [
            {
                "entry": launch.entry,
                "threads": launch.threads,
                "shared_bytes": launch.shared_bytes,
                "schedule": {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(schedule).items()},
                "roles": summary.roles(grid),
                "shared_memory": summary.memory_map(grid),
                **(asdict(self._binary.usage[launch.entry]) if self._binary else {}),
            }
            for (grid, launch), schedule in zip(module.launches.items(), module.schedules)
        ]
        return {
            "kernel": module.function.name,
            "signature": summary.signature(module.function),
            "arch": module.arch,
            "assumptions": list(summary.assumed(module.function, module.assumptions)),
            "notes": [note.to_dict() for note in module.function.notes],
            "launches": launches,
            "diagnostics": list(self._binary.diagnostics if self._binary else ()),
        }
