"""Tell what the compiler makes of a kernel: what it fuses and stores, its schedule, and the time that it predicts."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from tkdsl.cli.options import add_gpu_arguments, add_target_arguments
from tkdsl.cli.output import STANDARD_OUTPUT, refuse_own_source, write_output
from tkdsl.cli.target import load_target
from tkdsl.errors import ArgumentError


def configure(parser: argparse.ArgumentParser) -> None:
    add_target_arguments(parser)
    add_gpu_arguments(parser)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="give the report as JSON")
    form.add_argument(
        "--html", nargs="?", const="", metavar="OUT", help="give a page with charts, the source and the CUDA"
    )
    about = "run the code on the simulator at small sizes, and add what it counts (default: only with --html)"
    parser.add_argument("--counts", action=argparse.BooleanOptionalAction, help=about)
    about = "a file (default: standard output, or KERNEL.html for a page where that is a terminal)"
    parser.add_argument("-o", "--output", metavar="OUT", help=about)


def run(options: argparse.Namespace) -> None:
    suffix = Path(options.output or "").suffix.lower()
    is_page = options.html is not None or (suffix in (".html", ".htm") and not options.json)
    target, is_data = load_target(options), options.json or suffix == ".json"
    if options.counts and options.gradient:
        raise ArgumentError("`--counts` cannot run a derived backward", hint="leave out one of the two options")
    stem = target.kernel.__name__ + ("_backward" if options.gradient else "")
    usual = f"{stem}.html" if is_page and sys.stdout.isatty() else STANDARD_OUTPUT
    refuse_own_source(destination := options.html or options.output or usual, target)
    built = target.kernel.compile(
        target.signature, options.arch, target.constants, options.schedule, gradient=options.gradient
    )
    if (is_page or options.counts) and hasattr(built, "parts"):
        raise ArgumentError("a kernel that loops over lists has no page and no counts", hint="ask for text or `--json`")
    report = built.report.to_dict()
    if (is_page and not options.gradient) if options.counts is None else options.counts:
        from tkdsl.testing.counting import count

        report["counted"] = count(built._module, target.kernel, target.signature, target.constants)
    if is_page:
        from tkdsl.cli.page.document import render

        text = render(report, built._module)
    else:
        text = json.dumps(report, indent=2) if is_data else "\n".join([str(built.report), *_counted(report)])
    write_output(destination, text + "\n")
    if destination != STANDARD_OUTPUT:
        print(f"wrote {destination}", file=sys.stderr)


def _counted(report: dict[str, Any]) -> list[str]:
    if "counted" not in report:
        return []
    from tkdsl.testing.counting import facts_of, heading_of

    lines = ["", heading_of(report["counted"])]
    for launch in report["counted"].get("launches", ()):
        lines += [f"  {launch['entry']}", *(f"    {name:<17} {fact}" for name, fact in facts_of(launch))]
    return lines
