"""Check a kernel on drawn sizes, values, strides and tilings, and shrink any example that it gets wrong."""

from __future__ import annotations

import argparse
import os
import shlex
import sys
from typing import Any

from tkdsl.backends import cache
from tkdsl.cli.options import add_target_arguments, seconds, whole_number
from tkdsl.cli.target import Target, load_target
from tkdsl.errors import ArgumentError


def configure(parser: argparse.ArgumentParser) -> None:
    add_target_arguments(parser)
    option = parser.add_argument
    option("--reference", metavar="NAME", help="a function in the file (default: the unfused program, in float64)")
    option("--strategies", metavar="NAME", help="a dict in the file, of strategies for parameters and sizes")
    option("--backend", action="append", metavar="B", help="cpu, sim or cuda; may be repeated (default: all there are)")
    option("--arch", metavar="A", help="such as avx2 for cpu, or sm_80 for sim")
    option("--empty", action="store_true", help="draw sizes from 0, and not from 1")
    option("--seconds", type=seconds, default=16, help="about how long to draw examples (default: %(default)s)")
    option("--seed", type=whole_number, default=0, help="of the examples (default: %(default)s)")
    option("--case", help="run only the example that a failure printed")


def run(options: argparse.Namespace) -> int:
    os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", str(cache.directory() / "hypothesis"))  # or it is made here
    from tkdsl.testing import CheckFailure, check

    target = load_target(options)
    try:
        summary = check(
            target.kernel,
            _named(target, options.reference),
            target.signature,
            constants=target.constants,
            backends=options.backend and [name for names in options.backend for name in names.split(",")],
            strategies=_named(target, options.strategies),
            empty=options.empty,
            arch=options.arch,
            seconds=options.seconds,
            seed=options.seed,
            case=options.case,
        )
    except CheckFailure as failure:
        failure.command = _command(options, failure.backend, str(failure.case))
        print(f"error: {failure}", file=sys.stderr)
        return 1
    print(summary)
    return 0


def _named(target: Target, name: str | None) -> Any:
    if name is not None and name not in vars(target.module):
        raise ArgumentError(f"{target.module.__file__} defines no `{name}`", hint="name something at its top level")
    return name and vars(target.module)[name]


def _command(options: argparse.Namespace, backend: str, case: str) -> str:
    pairs = [("--sig", options.sig), *(("-D", text) for text in options.constants), ("--reference", options.reference)]
    pairs += [("--backend", backend), ("--arch", options.arch), ("--case", case)]
    return shlex.join(["tkdsl", "check", options.target, *(word for pair in pairs if pair[1] for word in pair)])
