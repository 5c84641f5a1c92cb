"""Compiles CUDA C with NVRTC, through CuPy. It needs no GPU, and never initialises the driver."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from tkdsl.backends.cache import cached
from tkdsl.backends.parallel_compilation import outside_python
from tkdsl.errors import BackendError

INSTALL = 'run `pip install ".[cuda]"` in a checkout of tkdsl (`".[cuda12]"` for CUDA 12)'
_LONGEST_LOG = 30  # lines that an error quotes
_OPTIONS = ("-std=c++17", "--ptxas-options=-v", "-lineinfo")
_USAGE = re.compile(
    r"Function properties for (?P<entry>\S+)\s+[^\n]*?\d+ bytes stack frame, (?P<spills>\d+) bytes spill"
    r"[^\n]*\s+[^\n]*?Used (?P<registers>\d+) registers"
)


@dataclass(frozen=True)
class Usage:
    """What one thread of a kernel needs."""

    registers: int
    spill_bytes: int


@dataclass(frozen=True)
class Binary:
    ptx: str
    cubin: bytes
    log: str

    def to_bytes(self) -> bytes:
        return b"\0".join([self.ptx.encode(), self.log.encode(), self.cubin])

    @staticmethod
    def from_bytes(data: bytes) -> Binary:
        ptx, log, cubin = data.split(b"\0", 2)
        return Binary(ptx.decode(), cubin, log.decode())

    @property
    def usage(self) -> dict[str, Usage]:
        """By entry point."""
        found = _USAGE.finditer(self.log)
        return {m["entry"]: Usage(int(m["registers"]), int(m["spills"])) for m in found}

    @property
    def diagnostics(self) -> tuple[str, ...]:
        """Where ptxas serialised MMAs or ignored a register split. It reports these as mere information."""
        return tuple(line.strip() for line in self.log.splitlines() if re.search(r"\(C75\d\d\)", line))


@dataclass(frozen=True)
class _Toolchain:
    nvrtc: Any
    version: tuple[int, int]
    headers: str

    def options(self, arch: str) -> list[str]:
        # NVRTC's own cache initialises the driver, which breaks forked children, and drops ptxas's log on a hit.
        uncached = ["--no-cache"] if self.version >= (12, 9) else []
        return [f"-arch={arch}", f"-I{self.headers}", *_OPTIONS, *uncached]


def _missing(problem: str, fault: Exception | None = None) -> BackendError:
    detail = next((f" ({line.strip()[:160]})" for line in str(fault or "").splitlines() if line.strip()), "")
    return BackendError(f"compiling CUDA needs {problem}{detail}", hint=INSTALL)


@cache
def load_toolchain() -> _Toolchain:
    try:
        from cuda import pathfinder
        from cupy.cuda import nvrtc
    except ImportError as fault:
        raise _missing("CuPy and NVRTC, and CuPy cannot be imported", fault) from None
    try:
        version = nvrtc.getVersion()
    except (ImportError, OSError, RuntimeError) as fault:
        raise _missing("NVRTC, which cannot be loaded", fault) from None
    try:
        headers = pathfinder.find_nvidia_header_directory("cudart")
    except RuntimeError as fault:
        raise _missing("the CUDA headers, which cannot be found", fault) from None
    if headers is None:
        raise _missing("the CUDA headers, which cannot be found")
    return _Toolchain(nvrtc, version, headers)


def version() -> str:
    """Raises, saying which part is missing, if nothing can be compiled."""
    return ".".join(map(str, load_toolchain().version))


def is_available() -> bool:
    try:
        load_toolchain()
    except BackendError:
        return False
    return True


def compile_source(source: str, name: str, arch: str) -> Binary:
    """`name` is the kernel's, for messages. `arch` is a real target, such as "sm_90a", so that ptxas runs too."""
    toolchain = load_toolchain()
    key = source, toolchain.version, toolchain.options(arch)
    return Binary.from_bytes(cached("nvrtc", key, lambda: _compile(toolchain, source, name, arch).to_bytes()))


def _compile(toolchain: _Toolchain, source: str, name: str, arch: str) -> Binary:
    nvrtc = toolchain.nvrtc
    program = nvrtc.createProgram(source, f"{name}.cu", [], [])

    def log() -> str:
        return str(nvrtc.getProgramLog(program)).replace("\0", "").strip()

    try:
        with outside_python():
            nvrtc.compileProgram(program, toolchain.options(arch))
        return Binary(nvrtc.getPTX(program).decode().rstrip("\0"), _whole(nvrtc.getCUBIN(program)), log())
    except nvrtc.NVRTCError as fault:
        lines = (log() or str(fault)).splitlines()
        shown = [*lines[:_LONGEST_LOG], "..."] if len(lines) > _LONGEST_LOG else lines
        quoted = "".join(f"\n    {line}" for line in shown)
        hint = "`tkdsl compile --emit cu` writes the source that it was given; please report it with the kernel"
        raise BackendError(f"NVRTC {version()} cannot compile `{name}` for {arch}:{quoted}", hint=hint) from None
    finally:
        nvrtc.destroyProgram(program)


def _whole(cubin: bytes) -> bytes:
    """CuPy drops a cubin's last byte, as if it ended a string. The last table of an ELF file ends in a zero."""

    def field(offset: int, width: int) -> int:
        return int.from_bytes(cubin[offset : offset + width], "little")

    segments_end = field(32, 8) + field(54, 2) * field(56, 2)
    sections_end = field(40, 8) + field(58, 2) * field(60, 2)
    return cubin.ljust(max(segments_end, sections_end), b"\0")
