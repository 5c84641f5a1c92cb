"""Show what the cache of compiled code and tuned schedules holds, or clear it."""

from __future__ import annotations

import argparse
import json

from tkdsl.backends import cache
from tkdsl.errors import BackendError

_MEANINGS = {
    "cpu": "kernels for the CPU",
    "nvrtc": "kernels for a GPU",
    "pool": "the CPU's thread pool",
    "tuned": "tuned schedules",
    cache.DRAFT: "being written, or left by a killed process",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["show", "clear"], default="show", help="default: show")
    parser.add_argument("--clear", action="store_true", help="the same as `clear`")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def run(options: argparse.Namespace) -> None:
    folder = cache.directory()
    if options.clear or options.action == "clear":
        removed = cache.clear()
        if left := cache.entries():
            raise BackendError(f"{len(left)} entries in {folder} cannot be removed", hint="check its permissions")
        print(json.dumps({"removed": removed}) if options.json else f"removed {_entries(removed)} from {folder}")
        return
    sizes: dict[str, list[int]] = {}
    for entry in sorted(cache.entries(), key=lambda entry: entry.kind):
        sizes.setdefault(entry.kind, []).append(entry.nbytes)
    count, nbytes = sum(map(len, sizes.values())), sum(map(sum, sizes.values()))
    if options.json:
        kinds = {kind: {"entries": len(each), "bytes": sum(each)} for kind, each in sizes.items()}
        totals = {"directory": str(folder), "entries": count, "bytes": nbytes, "limit": cache.limit()}
        print(json.dumps(totals | {"kinds": kinds}))
        return
    print(f"{folder}: {_entries(count)}, {spell_bytes(nbytes)} of at most {spell_bytes(cache.limit())}")
    for kind, each in sizes.items():
        print(f"  {len(each):>5}  {spell_bytes(sum(each)):>9}  {_MEANINGS.get(kind, kind)}")


def _entries(count: int) -> str:
    return f"{count} {'entry' if count == 1 else 'entries'}"


def spell_bytes(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
