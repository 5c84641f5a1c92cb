"""The small wrappers at the top of a generated file: those of `prelude.cuh`, and those that vary with a shape."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from tkdsl.ir.dtypes import DType


@cache
def definitions() -> dict[str, str]:
    _, *parts = re.split(r"^//: (\w+)\n", Path(__file__).with_suffix(".cuh").read_text(encoding="utf-8"), flags=re.M)
    return dict(zip(parts[::2], parts[1::2]))


def _words(code: str) -> set[str]:
    return set(re.findall(r"\w+", re.sub(r'//.*|"[^"\n]*"', "", code)))


def prelude_for(code: str, wrappers: Iterable[str]) -> str:
    """`wrappers` follow the fixed definitions that they or `code` need."""
    chosen = list(wrappers)
    needed = _words("".join([code, *chosen]))
    for name, text in reversed(definitions().items()):
        if name in needed:
            chosen.insert(0, text)
            needed |= _words(text)
    spaced = (f"\n{text}\n" if text.count("\n") > 2 else text for text in chosen)
    return re.sub(r"\n{3,}", "\n\n", "".join(spaced)).strip() + "\n"


def _wrapped(items: Iterable[str], quote: str = "") -> str:
    lines = textwrap.wrap(", ".join(item.replace(" ", "\0") for item in items), 108)
    return "\n      ".join(f"{quote}{line}{quote}" for line in lines).replace("\0", " ")


def tma_load(rank: int) -> tuple[str, str]:
    """A wrapper's name and text."""
    name = f"tma_load_{rank}d"
    parameters = "".join(f", int c{i}" for i in range(rank))
    places = ", ".join(f"%{3 + i}" for i in range(rank))
    operands = "".join(f', "r"(c{i})' for i in range(rank))
    return name, (
        f"DEVICE void {name}(int offset, const TensorMap& map, unsigned barrier{parameters}) {{\n"
        f'  asm volatile(\n      "cp.async.bulk.tensor.{rank}d." TMA_SPACE ".global.mbarrier::complete_tx::bytes"\n'
        f'      " [%0], [%1, {{{places}}}], [%2];"\n'
        f'      ::"r"(address(offset)), "l"(&map), "r"(barrier){operands} : "memory");\n}}\n'
    )


def wgmma(columns: int, dtype: DType, a_in_registers: bool) -> tuple[str, str]:
    name = f"wgmma_64x{columns}_{dtype.short}_{'rs' if a_in_registers else 'ss'}"
    count = columns // 2
    a_inputs = [f'"r"(a[{i}])' for i in range(4)] if a_in_registers else ['"l"(a)']
    majors = ["TransposeB"] if a_in_registers else ["TransposeA", "TransposeB"]
    inputs = [*a_inputs, '"l"(b)', '"r"(int(accumulate))', *(f'"n"({major})' for major in majors)]
    places = [f"%{count + i}" for i in range(len(inputs))]
    a, (b, accumulate, *flags) = ", ".join(places[: len(a_inputs)]), places[len(a_inputs) :]
    accumulators = _wrapped((f"%{i}" for i in range(count)), '"')
    outputs = _wrapped(f'"+f"(d[{i}])' for i in range(count))
    a_type = "const unsigned*" if a_in_registers else "uint64"
    return name, (
        f"template <{', '.join(f'int {major}' for major in majors)}>\n"
        f"DEVICE void {name}(float* d, {a_type} a, uint64 b, bool accumulate) {{\n"
        f'  asm volatile(\n      "{{\\n.reg .pred p;\\nsetp.ne.b32 p, {accumulate}, 0;\\n"\n'
        f'      "wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{dtype.short}.{dtype.short} {{"\n'
        f"      {accumulators}\n"
        f'      "}}, {f"{{{a}}}" if a_in_registers else a}, {b}, p, 1, 1, {", ".join(flags)};\\n}}"\n'
        f"      : {outputs}\n      : {', '.join(inputs)});\n}}\n"
    )
