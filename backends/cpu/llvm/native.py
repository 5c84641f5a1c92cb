"""The uses of llvmlite: describing the host, compiling LLVM IR to an object file, and loading an object file."""

from __future__ import annotations

import functools
import itertools
import os
import platform
from dataclasses import replace
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from tkdsl.backends.cpu.python_api import REPORT, REPORT_ADDRESS, TABLE, TABLE_ADDRESS
from tkdsl.backends.parallel_compilation import outside_python
from tkdsl.errors import ArgumentError, BackendError
from tkdsl.lowering.cpu.targets import Machine

VERSION = llvmlite.__version__, llvm.llvm_version_info
USUAL_CACHES = {1: 32 << 10, 2: 1 << 20, 3: 32 << 20}
# What `arch=` can hold an x86 host down to: LLVM's name for the level, and the features that the host must have.
X86_LEVELS = {
    "avx512": ("x86-64-v4", "sse2 sse4.1 avx avx2 fma f16c avx512f avx512bw avx512dq avx512vl"),
    "avx2": ("x86-64-v3", "sse2 sse4.1 avx avx2 fma f16c"),
    "sse2": ("x86-64", "sse2"),
}


@functools.cache
def host(arch: str | None = None) -> Machine:
    if arch is None:
        if os.name != "posix" or platform.machine() not in ("x86_64", "amd64", "aarch64", "arm64"):
            message = f"the cpu back end needs x86-64 or AArch64 with POSIX threads, and this is {platform.platform()}"
            raise BackendError(message, hint="set TKDSL_BACKEND=interpreter")
        features = llvm.get_host_cpu_features().flatten()
        l1, l2, l3 = _caches(cores := os.cpu_count() or 1)
        return Machine(llvm.get_process_triple(), llvm.get_host_cpu_name(), features, l1, l2, cores, l3)
    machine = host()
    levels = [name for name, (_, needs) in X86_LEVELS.items() if all(map(machine.has, needs.split()))]
    if arch not in (levels := ["neon"] if machine.is_arm else levels):
        raise ArgumentError(f"this processor cannot run {arch!r}", hint=f"leave `arch` out, or choose from {levels}")
    cpu, features = X86_LEVELS.get(arch, ("generic", "neon"))
    return replace(machine, cpu=cpu, features=",".join(f"+{feature}" for feature in features.split()))


def _caches(cores: int) -> tuple[int, int, int]:
    """The bytes of one core's first two levels of data cache, and of everyone's third, where Linux tells them."""
    found = dict(USUAL_CACHES)
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            level, kind, size = ((folder / name).read_text().strip() for name in ("level", "type", "size"))
            if kind != "Instruction" and size.endswith("K") and int(size[:-1]):
                sharers = int((folder / "shared_cpu_map").read_text().replace(",", ""), 16).bit_count()
                copies = max(cores // max(sharers, 1), 1) if level == "3" else 1
                found[int(level)] = copies * int(size[:-1]) << 10
        except (OSError, ValueError):
            continue
    return found[1], found[2], found[3]


def _target_machine(machine: Machine) -> Any:
    if machine.triple == llvm.get_process_triple():
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(machine.cpu, machine.features, opt=2, reloc="pic", codemodel="small")


@outside_python()
def assemble(text: str, machine: Machine) -> bytes:
    """Compiles LLVM IR to an object file. The IR is already vectorized, so a few cleanup passes suffice."""
    target, module = _target_machine(machine), llvm.parse_assembly(text, llvm.create_context())
    module.data_layout = str(target.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(2)))
    return bytes(target.emit_object(module))


@functools.cache
def _linker() -> Any:
    return llvm.create_lljit_compiler(_target_machine(host()), use_jit_link=True)


class Library:
    """An object file in memory, for as long as this lives. Indexing gives the address of an exported function."""

    _serial = itertools.count()

    def __init__(self, machine_code: bytes, *exports: str) -> None:
        recipe = llvm.JITLibraryBuilder().add_object_img(machine_code).add_current_process()
        recipe.import_symbol(TABLE, TABLE_ADDRESS)
        recipe.import_symbol(REPORT, REPORT_ADDRESS)
        for name in exports:
            recipe.export_symbol(name)
        try:
            linker = _linker()
            with outside_python():  # llvmlite makes one call at a time, so this may wait for another compile.
                self._linked = recipe.link(linker, f"tkdsl.{next(self._serial)}")
        except RuntimeError as fault:
            hint = "the process must be allowed to map executable memory; or set TKDSL_BACKEND=interpreter"
            raise BackendError(f"LLVM could not load compiled code: {fault}", hint=hint) from None

    def __getitem__(self, name: str) -> int:
        return int(self._linked[name])
