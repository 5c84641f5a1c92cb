"""Tell what the compiler makes of a kernel: what it fuses, the recurrences it derives, what it stores and why."""

from __future__ import annotations

import argparse
import json

from tkdsl.cli.output import STANDARD_OUTPUT, write_output
from tkdsl.cli.target import add_gpu_arguments, add_target_arguments, load_target


def configure(parser: argparse.ArgumentParser) -> None:
    add_target_arguments(parser)
    add_gpu_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(options: argparse.Namespace) -> None:
    target = load_target(options)
    report = target.kernel.compile(target.signature, options.arch, target.constants, options.schedule).report
    write_output(STANDARD_OUTPUT, f"{json.dumps(report.to_dict(), indent=2) if options.json else report}\n")
