"""`compile` and `compile_for`, for a kernel with lists."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tkdsl.backends.cuda.launch.batches import BatchedHost
from tkdsl.backends.cuda.launch.batches import Step as Started
from tkdsl.backends.interface import View, row_major
from tkdsl.errors import ArgumentError
from tkdsl.ir.assumptions import TYPICAL_SIZE
from tkdsl.runtime import failures
from tkdsl.runtime.ahead_of_time import APART, backend_to_build_for, meta_view
from tkdsl.runtime.arguments import describe
from tkdsl.runtime.built import Built
from tkdsl.runtime.kernel import Kernel
from tkdsl.runtime.lists import calls
from tkdsl.runtime.lists.overlaps import Spans
from tkdsl.runtime.lists.plans import Described, bind
from tkdsl.runtime.lists.steps import Group, Step, Steps
from tkdsl.runtime.signature import Entry, signature_for
from tkdsl.runtime.variants import Variant


def compile_signature(kernel: Kernel, text: str, constants: Any, gradient: Any) -> Any:
    """As for a call on arrays of the sizes that the signature is tuned for."""
    signature, made = signature_for(text, kernel._parameters), list[View]()

    def stand_in(entry: Entry) -> Any:
        if entry.dtype is None or entry.shape is None:
            return entry.dtype and entry.dtype.dtype.type(1)
        shape = tuple(signature.tuned.get(n, TYPICAL_SIZE) if isinstance(n, str) else n for n in entry.shape)
        strides = tuple(stride * (2 if entry.order == "any" else 1) for stride in row_major(shape))
        if entry.order == "t":
            strides = (*strides[:-2], 1, shape[-2])
        made.append(View(None, (1 + len(made)) << 40, entry.dtype, shape, strides))
        return made[-1]

    args = list(map(stand_in, signature.entries))
    for i, members in signature.lists.items():
        args[i] = type(members)(map(stand_in, members))
    return compile_call(kernel, *kernel._bind(args, dict(constants)), gradient)


def compile_call(kernel: Kernel, args: Sequence[Any], constants: dict[str, Any], gradient: Any) -> Any:
    if gradient:
        hint = "a gradient is derived member by member, so compile that of a kernel on one member"
        raise ArgumentError("the backward of a call with lists cannot be built ahead of time", hint=hint)
    storages: list[int] = []
    given = calls.described(kernel, args, lambda item, name: meta_view(item, name, storages) or describe(item, name))
    real = calls.described(kernel, given, lambda x, _: None if isinstance(x, View) and x.pointer >= APART else x)
    backend = backend_to_build_for(kernel, calls.leaves(real), calls.leaf_names(kernel, given))
    binding = bind(kernel, given, constants)
    entangled = Spans(binding, given, kernel._names).entangled(given, calls.words_of(given))
    steps = Steps(kernel, binding, given, backend, entangled)
    parts = [
        part for step in steps.steps for part in (*map(_batched, step.groups), *_singles(steps, step, given, backend))
    ]
    return parts[0].built if len(parts) == 1 and not binding.plan.families else BuiltForLists(kernel.__name__, parts)


@dataclass
class Part:
    """One variant of one stage. `launches` are as in a report's dict, but count all its members."""

    built: Built
    members: int
    is_batched: bool
    launches: list[dict[str, Any]]
    seconds: float
    temporary_bytes: int


def _batched(group: Group) -> Part:
    module = group.variant.executable.module  # type: ignore[union-attr]
    built, reserved = Built.of(group.variant.function, module), list[int]()

    def reserve(nbytes: int) -> int:
        reserved.append(nbytes)
        return 0

    steps = BatchedHost(module.function, module.launches, group.calls).steps(group.slots, reserve)
    typical = max(module.assumptions.typical(math.prod(x.shape)) for x in group.variant.function.parameters)
    launches, gap = built.report.to_dict()["launches"], module.machine.launch_seconds
    seconds = len(steps) * gap
    for launch in launches:
        blocks = [x.blocks for x in steps if isinstance(x, Started) and x.launch.entry == launch["entry"]]
        launch |= {"starts": len(blocks), "blocks": max(blocks, default=0)}
        seconds += bool(blocks) * max(launch["predicted"]["seconds"] - gap, 0) * group.elements / max(typical, 1)
    return Part(built, len(group.calls), True, launches, seconds, sum(reserved))


def _singles(steps: Steps, step: Step, given: Described, backend: Any) -> list[Part]:
    parts: dict[tuple[Any, Variant], Part] = {}
    for position, forms in step.singles:
        program, args = forms.whole.program, [steps.described(x, given, position) for x in forms.whole.inputs]
        args = [
            replace(x, pointer=(1 + i) * APART) if isinstance(x, View) and not x.pointer else x
            for i, x in enumerate(args)
        ]
        with program._compiling():
            key = next((key for key in parts if key[0] is forms and _suits(key[1], args, backend)), None)
            if key is None:
                key = forms, (variant := program._checked(args, {}, backend)[0])
                with failures.building(variant.function, variant.formals.assumptions, lambda: backend):
                    built = Built(variant.function, variant.formals.assumptions, backend.machine(), backend.pins)
                parts[key] = Part(built, 0, False, [], 0, 0)
        parts[key].members += 1
    for part in parts.values():
        report = part.built.report.to_dict()
        part.launches = [launch | {"starts": launch["starts"] * part.members} for launch in report["launches"]]
        part.seconds, part.temporary_bytes = report["predicted_seconds"] * part.members, report["temporary_bytes"]
    return list(parts.values())


def _suits(variant: Variant, args: Sequence[Any], backend: Any) -> bool:
    return variant.suits(variant.formals.bind(args)) and variant.formals.is_aligned_as(args, backend)


class BuiltForLists:
    """`parts` has a `Built` for each variant of each stage. The texts are those of all the parts, one after another."""

    def __init__(self, name: str, parts: Sequence[Part]) -> None:
        self._name, self._parts, self.parts = name, parts, [part.built for part in parts]

    def __repr__(self) -> str:
        return f"<{self._name}, built in {len(self.parts)} parts>"

    @property
    def source(self) -> str:
        """The CUDA C of the kernels, with no launcher. Each part is a translation unit of its own."""
        return "\n".join(part._module.source for part in self.parts)

    @property
    def ir(self) -> str:
        return "\n".join(part.ir for part in self.parts)

    @property
    def ptx(self) -> str:
        return "\n".join(part.ptx for part in self.parts)

    @property
    def sass(self) -> str:
        return "\n".join(part.sass for part in self.parts)

    @property
    def cubin(self) -> bytes:
        if len(self.parts) != 1:
            raise ArgumentError(f"`{self._name}` has {len(self.parts)} cubins", hint="take each from `.parts`")
        return self.parts[0].cubin

    @property
    def header(self) -> str:
        hint = "compile a kernel on one member, and call that for each"
        raise ArgumentError(f"`{self._name}` loops over lists, so it has no C launcher", hint=hint)

    def named(self, name: str) -> str:
        return self.header

    @cached_property
    def report(self) -> ListReport:
        return ListReport(self._name, self._parts)


@dataclass
class ListReport:
    """A batch's time is that of a typical member, scaled by the elements of them all."""

    name: str
    parts: Sequence[Part]

    def to_dict(self) -> dict[str, Any]:
        return {
            "kernel": self.name,
            "launches": [launch for part in self.parts for launch in part.launches],
            "predicted_seconds": sum(part.seconds for part in self.parts),
            "temporary_bytes": sum(part.temporary_bytes for part in self.parts),
            "parts": [x.built.report.to_dict() | {"members": x.members, "batched": x.is_batched} for x in self.parts],
        }

    def __str__(self) -> str:
        lines = []
        for number, part in enumerate(self.parts, 1):
            how = "in a batch; what follows is for a typical one" if part.is_batched else "one at a time"
            lines += [f"Part {number} runs {part.members:,} of its calls {how}.", "", str(part.built.report), ""]
        whole = self.to_dict()
        starts = sum(launch["starts"] for launch in whole["launches"])
        summary = f"  predicted {whole['predicted_seconds'] * 1e6:,.1f} us; launches started: {starts:,}"
        return "\n".join([*lines, "The whole call", summary])
