"""Prints a kernel for batches: each block looks up its call in a table, and runs the grid on that call's arguments."""

from __future__ import annotations

from tkdsl.backends.cuda.codegen.emitter import Emitter
from tkdsl.backends.cuda.codegen.lines import INDENT
from tkdsl.backends.cuda.launch.batches import table_fields
from tkdsl.backends.cuda.launch.plan import Launch


def print_for_batches(out: Emitter, launch: Launch, bounds: str) -> str:
    """`out` holds the grid's code. The table is laid out as `table_type` has it."""
    entry, fields = launch.entry, [out.parameters[parameter] for parameter in table_fields(launch)]
    declarations = "".join(f",\n{INDENT * 2}{type} {name}" for type, name in fields)
    arguments = "".join(f", call.{name}" for _, name in fields)
    lines = [
        f"struct {entry}_call {{",
        *(f"{INDENT}{type.removesuffix(' __restrict__')} {name};" for type, name in fields),
        "};",
        "",
        f"struct {entry}_table {{",
        f"{INDENT}{entry}_call calls[{launch.capacity}];",
        f"{INDENT}unsigned first_blocks[{launch.capacity}];",
        f"{INDENT}unsigned count;",
        "};",
        "",
        f"__device__ __forceinline__ void {entry}_block(\n{INDENT * 2}unsigned {out.block_index}{declarations}) {{",
        *out.lines,
        "}",
        "",
        f'extern "C" __global__ void {bounds} {entry}(const __grid_constant__ {entry}_table table) {{',
        f"{INDENT}unsigned low = 0, high = table.count;",
        f"{INDENT}while (high - low > 1) {{",
        f"{INDENT * 2}const unsigned middle = (low + high) / 2;",
        f"{INDENT * 2}if (table.first_blocks[middle] <= blockIdx.x) low = middle; else high = middle;",
        f"{INDENT}}}",
        f"{INDENT}const auto& call = table.calls[low];",
        f"{INDENT}{entry}_block(blockIdx.x - table.first_blocks[low]{arguments});",
        "}\n",
    ]
    return "\n".join(lines)
