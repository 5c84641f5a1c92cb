"""The PTX wrappers at the top of a generated file: those of the `.cuh` files, and those that vary with a shape."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

from tkdsl.backends.cuda.codegen.scalars import C_TYPES
from tkdsl.ir.dtypes import DType
from tkdsl.lowering.gpu.mma.instructions import MMA_SYNC, WGMMA, MmaInstruction

_FILES = Path(__file__).with_suffix(".cuh"), Path(__file__).with_name("tcgen05.cuh")


@cache
def definitions(*files: Path) -> dict[str, str]:
    texts = (file.read_text(encoding="utf-8") for file in files or _FILES)
    sections = (re.split(r"^//: (\w+)\n", text, flags=re.M)[1:] for text in texts)
    return {name: text for parts in sections for name, text in zip(parts[::2], parts[1::2])}


def _words(code: str) -> set[str]:
    return set(re.findall(r"\w+", re.sub(r'//.*|"[^"\n]*"', "", code)))


def prelude_for(code: str, wrappers: Iterable[str], available: Mapping[str, str] | None = None) -> str:
    """`wrappers` follow the fixed definitions that they or `code` need."""
    chosen = list(wrappers)
    needed = _words("".join([code, *chosen]))
    for name, text in reversed([*(available or definitions()).items()]):
        if name in needed:
            chosen.insert(0, text)
            needed |= _words(text)
    spaced = (f"\n{text}\n" if text.count("\n") > 2 else text for text in chosen)
    return re.sub(r"\n{3,}", "\n\n", "".join(spaced)).strip() + "\n"


def _wrapped(items: Iterable[str], quote: str = "") -> str:
    lines = textwrap.wrap(", ".join(item.replace(" ", "\0") for item in items), 108)
    return "\n      ".join(f"{quote}{line}{quote}" for line in lines).replace("\0", " ")


def _coordinates(rank: int, first: int) -> tuple[str, str, str]:
    """TMA coordinates, as C parameters, as `asm` placeholders, and as `asm` operands."""
    parameters, operands = ("".join(form.format(i) for i in range(rank)) for form in (", int c{}", ', "r"(c{})'))
    return parameters, ", ".join(f"%{first + i}" for i in range(rank)), operands


def tma_load(rank: int, peers: int) -> tuple[str, str]:
    """A wrapper's name and text."""
    name = f"tma_{'load' if peers == 1 else f'multicast_{peers}'}_{rank}d"
    parameters, places, operands = _coordinates(rank, 3)
    space, kind, mask = '" TMA_SPACE "', "", ""
    if peers > 1:
        space, kind, mask = "shared::cluster", ".multicast::cluster", f", {(1 << peers) - 1}"
    return name, (
        f"DEVICE void {name}(int offset, const TensorMap& map, unsigned barrier{parameters}) {{\n"
        f'  asm volatile(\n      "cp.async.bulk.tensor.{rank}d.{space}.global.mbarrier::complete_tx::bytes{kind}"\n'
        f'      " [%0], [%1, {{{places}}}], [%2]{mask};"\n'
        f'      ::"r"(address(offset)), "l"(&map), "r"(barrier){operands} : "memory");\n}}\n'
    )


def paired_tma_load(rank: int) -> tuple[str, str]:
    """Its mbarrier may be in the other block of a pair."""
    name, (parameters, places, operands) = f"tma_paired_load_{rank}d", _coordinates(rank, 3)
    return name, (
        f"DEVICE void {name}(int offset, const TensorMap& map, unsigned barrier{parameters}) {{\n"
        f'  asm volatile(\n      "cp.async.bulk.tensor.{rank}d.cta_group::2.shared::cluster.global"\n'
        f'      ".mbarrier::complete_tx::bytes [%0], [%1, {{{places}}}], [%2];"\n'
        f'      ::"r"(address(offset)), "l"(&map), "r"(barrier){operands} : "memory");\n}}\n'
    )


def tma_prefetch(rank: int) -> tuple[str, str]:
    name, (parameters, places, operands) = f"tma_prefetch_{rank}d", _coordinates(rank, 1)
    return name, (
        f"DEVICE void {name}(const TensorMap& map{parameters}) {{\n"
        f'  asm volatile("cp.async.bulk.prefetch.tensor.{rank}d.L2.global [%0, {{{places}}}];"\n'
        f'      ::"l"(&map){operands});\n}}\n'
    )


def tma_store(rank: int, adds: bool = False) -> tuple[str, str]:
    name, (parameters, places, operands) = f"tma_{'add' if adds else 'store'}_{rank}d", _coordinates(rank, 2)
    opcode = f"cp{'.reduce' if adds else ''}.async.bulk.tensor.{rank}d.global.shared::cta{'.add' if adds else ''}"
    return name, (
        f"DEVICE void {name}(int offset, const TensorMap& map{parameters}) {{\n"
        f'  asm volatile(\n      "{opcode}.bulk_group"\n'
        f'      " [%1, {{{places}}}], [%0];\\n"\n'
        f'      "cp.async.bulk.commit_group;" ::"r"(address(offset)), "l"(&map){operands} : "memory");\n}}\n'
    )


def vector_atomic_add(dtype: DType, count: int) -> tuple[str, str]:
    """Only the first `inside` elements are within bounds. Before sm_90 each takes an instruction of its own."""
    name, type = f"atomic_add_{dtype.short}x{count}", C_TYPES[dtype]
    places = ", ".join(f"%{i + 1}" for i in range(count))
    element = '"f"(x[{}])' if dtype.itemsize == 4 else '"h"(bit_cast<unsigned short>(x[{}]))'
    operands = _wrapped(map(element.format, range(count)))
    opcode = f"red.global.add{'' if dtype.itemsize == 4 else '.noftz'}.v{count}.{dtype.short}"
    return name, (
        f"DEVICE void {name}({type}* at, const {type}* x, int inside) {{\n#if __CUDA_ARCH__ >= 900\n"
        f'  if (inside >= {count}) asm volatile("{opcode} [%0], {{{places}}};"\n'
        f'      ::"l"(__cvta_generic_to_global(at)), {operands} : "memory");\n  else\n#endif\n'
        f"  UNROLLED for (int j = 0; j < {count}; ++j) if (j < inside) atomicAdd(at + j, x[j]);\n}}\n"
    )


def _operand_type(dtype: DType) -> str:
    return {"f32": "tf32", "i8": "s8"}.get(dtype.short, dtype.short)


def _mma_types(mma: MmaInstruction, a: DType, b: DType, is_sparse: bool = False) -> tuple[str, str, str]:
    """The accumulator's C type and constraint, and the instruction's depth and types."""
    type, constraint, name = ("float", "+f", "f32") if a.is_float else ("int", "+r", "s32")
    depth = mma.depth(a) * (2 if is_sparse else 1)
    return type, constraint, f"k{depth}{{}}.{name}.{_operand_type(a)}.{_operand_type(b)}"


def _stem(a: DType, b: DType) -> str:
    return "_".join(dict.fromkeys(map(_operand_type, (a, b))))


def mma(a: DType, b: DType) -> tuple[str, str]:
    name, (type, constraint, types) = f"mma_{_stem(a, b)}", _mma_types(MMA_SYNC, a, b)
    opcode = f"mma.sync.aligned.m16n8{types.format('.row.col')}.{'f32' if a.is_float else 's32'}"
    return name, _warp_mma(name, opcode, type, constraint, 2, [], "")


def sparse_mma(a: DType, b: DType, selector: int) -> tuple[str, str]:
    """`selector` says which threads of each four supply the metadata."""
    name, (type, constraint, types) = f"mma_{_stem(a, b)}_sparse{selector}", _mma_types(MMA_SYNC, a, b, is_sparse=True)
    opcode = f"mma.sp::ordered_metadata.sync.aligned.m16n8{types.format('.row.col')}.{'f32' if a.is_float else 's32'}"
    return name, _warp_mma(name, opcode, type, constraint, 4, ["metadata"], f", %12, {selector}")


def scaled_mma(a: str, b: str, scale: str, count: int) -> tuple[str, str]:
    """Each row has `count` scales, in the low bytes of a register of the first threads of each four."""
    name, (depth, kind) = f"mma_{a}_{b}_{scale}", (64, "mxf4nvf4") if a == "e2m1" else (32, "mxf8f6f4")
    opcode = (
        f"mma.sync.aligned.m16n8k{depth}.row.col.kind::{kind}.block_scale.scale_vec::{count}X.f32.{a}.{b}.f32.{scale}"
    )
    return name, _warp_mma(name, opcode, "float", "+f", 2, ["a_scales", "b_scales"], ", %10, {0, 0}, %11, {0, 0}")


def _warp_mma(name: str, opcode: str, type: str, constraint: str, b_count: int, extras: list[str], tail: str) -> str:
    outputs = ", ".join(f'"{constraint}"(d[{i}])' for i in range(4))
    inputs = [*(f"a[{i}]" for i in range(4)), *(f"b[{i}]" for i in range(b_count)), *extras]
    parameters, right = "".join(f", unsigned {x}" for x in extras), ", ".join(f"%{8 + i}" for i in range(b_count))
    registers = ", ".join(f'"r"({x})' for x in inputs)
    return (
        f"DEVICE void {name}({type}* d, const unsigned* a, const unsigned* b{parameters}) {{\n"
        f'  asm("{opcode}"\n'
        f'      " {{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{{right}}}, {{%0, %1, %2, %3}}{tail};"\n'
        f"      : {outputs} : {registers});\n}}\n"
    )


def wgmma(
    columns: int, a: DType, b: DType, a_transposed: bool | None, b_transposed: bool, selector: int | None = None
) -> tuple[str, str]:
    """`a_transposed` is None if A is in registers. The name has "r", "s" or "t" (transposed) for each operand.

    With a `selector` A is sparse, and the last parameter is its metadata.
    """
    name = f"wgmma_64x{columns}_{_stem(a, b)}_{'r' if a_transposed is None else 'st'[a_transposed]}{'st'[b_transposed]}"
    count, (type, constraint, types) = columns // 2, _mma_types(WGMMA, a, b, selector is not None)
    a_inputs = [f'"r"(a[{i}])' for i in range(4)] if a_transposed is None else ['"l"(a)']
    a_type = "const unsigned*" if a_transposed is None else "uint64"
    *left, right, accumulate = (f"%{count + i}" for i in range(len(a_inputs) + 2))
    sparsity, variant, parameter, metadata = [], "", "", ""
    if selector is not None:
        name, sparsity = f"{name}_sparse{selector}", [f"%{count + len(a_inputs) + 2}", str(selector)]
        variant, parameter, metadata = ".sp", ", unsigned metadata", ', "r"(metadata)'
    signs = ["1", "1"] if a.is_float else []
    majors = [str(int(side)) for side in (a_transposed, b_transposed) if side is not None and WGMMA.can_transpose(a)]
    operands = ", ".join([f"{{{', '.join(left)}}}" if left[1:] else left[0], right, *sparsity, "p", *signs, *majors])
    accumulators = _wrapped((f"%{i}" for i in range(count)), '"')
    outputs = _wrapped(f'"{constraint}"(d[{i}])' for i in range(count))
    return name, (
        f"DEVICE void {name}({type}* d, {a_type} a, uint64 b, bool accumulate{parameter}) {{\n"
        f'  asm volatile(\n      "{{\\n.reg .pred p;\\nsetp.ne.b32 p, {accumulate}, 0;\\n"\n'
        f'      "wgmma.mma_async{variant}.sync.aligned.m64n{columns}{types.format("")} {{"\n'
        f'      {accumulators}\n      "}}, {operands};\\n}}"\n'
        f'      : {outputs}\n      : {", ".join(a_inputs)}, "l"(b), "r"(int(accumulate)){metadata});\n}}\n'
    )


def tcgen05_mma(kind: str, is_a_in_tensor_memory: bool, blocks: int, extra: str = "") -> tuple[str, str]:
    """`shape` is the instruction descriptor. The name ends in "t" or "s" for the memory that each operand is in."""
    family = f"{'paired_' if blocks > 1 else ''}{'sparse_' if extra == 'metadata' else ''}mma"
    name = f"tcgen05_{family}_{kind.partition('.')[0]}_{'t' if is_a_in_tensor_memory else 's'}s"
    opcode, shape, extras = {
        "": ("mma", "%3", ()),
        "metadata": ("mma.sp", "[%5], %3", ("metadata",)),
        "scales": ("mma", "%3, [%5], [%6]", ("a_scales", "b_scales")),
    }[extra]
    parameters, inputs = "".join(f", unsigned {x}" for x in extras), "".join(f', "r"({x})' for x in extras)
    type, place, constraint = ("unsigned", "[%1]", "r") if is_a_in_tensor_memory else ("uint64", "%1", "l")
    return name, (
        f"DEVICE void {name}(unsigned d, {type} a, uint64 b, unsigned shape, bool accumulate{parameters}) {{\n"
        f'  asm volatile(\n      "{{\\n.reg .pred p;\\nsetp.ne.b32 p, %4, 0;\\n"\n'
        f'      "tcgen05.{opcode}.cta_group::{blocks}.kind::{kind} [%0], {place}, %2, {shape}, p;\\n}}"\n'
        f'      ::"r"(d), "{constraint}"(a), "l"(b), "r"(shape), "r"(int(accumulate)){inputs} : "memory");\n}}\n'
    )


def tcgen05_load(shape: str, words: int, unit: int) -> tuple[str, str]:
    """`shape` moves `unit` words for each thread. The wait is in the same statement, so no use can come before it."""
    name, places = f"tcgen05_load_{shape}_x{words // unit}", _wrapped((f"%{i}" for i in range(words)), '"')
    outputs = _wrapped(f'"=r"(r[{i}])' for i in range(words))
    return name, (
        f"template <class T> DEVICE void {name}(T* to, unsigned from) {{\n  unsigned r[{words}];\n"
        f'  asm volatile(\n      "tcgen05.ld.sync.aligned.{shape}.x{words // unit}.b32 {{"\n      {places}\n'
        f'      "}}, [%{words}];\\ntcgen05.wait::ld.sync.aligned;"\n      : {outputs}\n      : "r"(from) : "memory");\n'
        f"  UNROLLED for (int j = 0; j < {words}; ++j) to[j] = bit_cast<T>(r[j]);\n}}\n"
    )


def tcgen05_store(shape: str, words: int, unit: int) -> tuple[str, str]:
    name, places = f"tcgen05_store_{shape}_x{words // unit}", _wrapped((f"%{i + 1}" for i in range(words)), '"')
    inputs = _wrapped(f'"r"(r[{i}])' for i in range(words))
    return name, (
        f"template <class T> DEVICE void {name}(unsigned to, const T* from) {{\n  unsigned r[{words}];\n"
        f"  UNROLLED for (int j = 0; j < {words}; ++j) r[j] = bit_cast<unsigned>(from[j]);\n"
        f'  asm volatile(\n      "tcgen05.st.sync.aligned.{shape}.x{words // unit}.b32 [%0], {{"\n'
        f'      {places} "}};"\n      ::"r"(to), {inputs} : "memory");\n}}\n'
    )
