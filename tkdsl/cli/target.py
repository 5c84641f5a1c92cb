"""Loads the kernel that `FILE[:KERNEL]` names, with its `--sig` and `-D` options."""

from __future__ import annotations

import argparse
import ast
import contextlib
import linecache
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import tkdsl
from tkdsl.errors import ArgumentError, CompileError, Location
from tkdsl.runtime.kernel import Kernel


@dataclass(frozen=True)
class Target:
    kernel: Kernel
    module: ModuleType
    signature: str | None  # `--sig`, or else the kernel's example
    constants: dict[str, Any]


def load_target(options: argparse.Namespace) -> Target:
    file, _, name = options.target.rpartition(":")
    if not file or not name.isidentifier() or Path(options.target).exists():
        file, name = options.target, ""
    module = load_module(Path(file))
    kernel = _find_kernel(module, file, name)
    constants = dict(_constant(text, module) for text in options.constants)
    for name in (name for name in constants if name in kernel._names):
        hint = f"give `run`, `bench` or `tune` the input `{name}=...`, or move the parameter after `*`"
        raise ArgumentError(f"`-D` sets constants, and `{name}` is a run-time parameter", hint=hint)
    return Target(kernel, module, kernel.example if options.sig is None else options.sig, constants)


def load_module(path: Path) -> ModuleType:
    """Run a file as an import would, so that it finds its neighbours and skips its `__main__` block."""
    try:
        source = path.read_bytes()
    except OSError as fault:
        hint = "name a Python file that defines a `@tk.kernel`, as `FILE` or `FILE:KERNEL`"
        raise ArgumentError(f"cannot read {path}: {fault.strerror}", hint=hint) from None
    module = ModuleType(f"__tkdsl_{path.stem}__")  # its own name could be that of a module already imported
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(path.resolve().parent))
    try:
        with contextlib.redirect_stdout(sys.stderr):  # standard output may be carrying the result
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except tkdsl.Error as error:
        error.location = error.location or _last_line_run(error, path)
        raise
    except SyntaxError as fault:
        raise CompileError(f"{path} is not valid Python: {fault.msg}", _syntax_location(fault)) from None
    except (Exception, SystemExit) as fault:
        hint = 'the file is run to find its kernels: mend this line, or move it under `if __name__ == "__main__":`'
        message = f"running {path} raised {type(fault).__name__}: {fault}"
        raise CompileError(message, _last_line_run(fault, path), hint) from fault
    return module


def _syntax_location(fault: SyntaxError) -> Location | None:
    if not fault.filename or not fault.lineno:
        return None
    start, end = (fault.offset or 1) - 1, (fault.end_offset or 1) - 1
    return Location(fault.filename, fault.lineno, start, end, (fault.text or "").rstrip())


def _last_line_run(fault: BaseException, path: Path) -> Location | None:
    frames = [frame for frame in traceback.extract_tb(fault.__traceback__) if frame.filename == str(path)]
    if not frames or not (frame := frames[-1]).lineno:
        return None
    text = linecache.getline(frame.filename, frame.lineno).rstrip()
    end = frame.end_colno if frame.end_lineno == frame.lineno else None
    return Location(frame.filename, frame.lineno, frame.colno or 0, end or len(text), text)


def _find_kernel(module: ModuleType, file: str, name: str) -> Kernel:
    kernels = {key: item for key, item in vars(module).items() if isinstance(item, Kernel)}
    if name in kernels:
        return kernels[name]
    own = {key: item for key, item in kernels.items() if item.__module__ == module.__name__} or kernels
    if name in vars(module):
        raise ArgumentError(f"`{name}` in {file} is not a kernel", hint="put `@tk.kernel` above its `def`")
    if not own:
        raise ArgumentError(f"{file} defines no kernel", hint="put `@tk.kernel` above a function at its top level")
    if not name and len(set(own.values())) == 1:
        return next(iter(own.values()))
    problem = f"{file} has no kernel `{name}`" if name else f"{file} has several kernels"
    raise ArgumentError(problem, hint="choose " + " or ".join(f"{file}:{key}" for key in own))


def _constant(text: str, module: ModuleType) -> tuple[str, Any]:
    name, _, value = (part.strip() for part in text.partition("="))
    if not name.isidentifier() or not value:
        raise ArgumentError(f"`-D {text}` is not of the form NAME=VALUE", hint="write, say, `-D causal=True`")
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        return name, ast.literal_eval(value)
    known = {f"tk.{key}": getattr(tkdsl, key) for key in tkdsl.__all__} | vars(module)
    if value not in known:
        hint = f"write True, False, None, a number, a tuple, or a string in quotes: -D \"{name}='{value}'\""
        if f"tk.{value}" in known:
            hint = f"write `-D {name}=tk.{value}`; or {hint}"
        raise ArgumentError(f"in `-D {text}`, `{value}` is no Python literal, and no name in the file", hint=hint)
    return name, known[value]
