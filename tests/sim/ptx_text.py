"""Wrap fragments of PTX into kernels that the tests can launch."""

import numpy as np

from tkdsl.backends import sim

HEADER = ".version 8.8\n.target sm_90a\n.address_size 64\n.extern .shared .align 1024 .b8 pool[];\n"


def aligned(count, dtype="i4"):
    spare = np.zeros(count * np.dtype(dtype).itemsize + 64, "u1")
    array = spare[-spare.ctypes.data % 64 :][: len(spare) - 64].view(dtype)
    array[:] = range(count)
    return array


def kernel(body, pointers=0, directives="", target="sm_90a"):
    """An entry `k`. `body` finds its pointers in %a0 up, its thread in %t and its shared memory in %s."""
    parameters = ", ".join(f".param .u64 p{i}" for i in range(pointers))
    loads = "".join(f"ld.param.u64 %a{i}, [p{i}];\n" for i in range(pointers))
    return f"""{HEADER.replace("sm_90a", target)}.visible .entry k({parameters}) {directives} {{
    .reg .pred %p<9>; .reg .b16 %h<9>; .reg .b32 %r<40>, %t, %s; .reg .b64 %d<9>, %a<9>, %at;
    mov.u32 %t, %tid.x; mov.u32 %s, pool;
    {loads}{body}
    }}"""


def run(body, *arrays, threads=32, shared=0, target="sm_90a", **options):
    ptx = kernel(body, len(arrays), target=target)
    return sim.launch(ptx, "k", block=(threads,), args=arrays, shared_bytes=shared, **options)


def evaluate(opcode, result, *operands):
    """Apply one instruction to arrays, a thread to each element. A string operand is an immediate."""
    arrays = [operand for operand in operands if not isinstance(operand, str)]
    out = np.zeros(len(arrays[0]), result)
    lines = ["mov.u32 %r0, %ctaid.x; mad.lo.u32 %t, %r0, 128, %t;", f"setp.ge.u32 %p0, %t, {len(out)}; @%p0 ret;"]
    names = []
    for index, array in enumerate([*arrays, out]):
        lines.append(f"mad.wide.u32 %at, %t, {array.itemsize}, %a{index};")
        names.append({1: "%h", 2: "%h", 4: "%r", 8: "%d"}[array.itemsize] + str(index + 1))
        if array is not out:
            lines.append(f"ld.global.u{8 * array.itemsize} {names[-1]}, [%at];")
        if array.dtype == bool:
            lines += [] if array is out else [f"setp.ne.u16 %p{index + 1}, {names[-1]}, 0;"]
            names[-1] = f"%p{index + 1}"
    *sources, target = names
    listed = [operand if isinstance(operand, str) else sources.pop(0) for operand in operands]
    lines.append(f"{opcode} {', '.join([target, *listed])};")
    if out.dtype == bool:
        lines.append(f"selp.u16 %h0, 1, 0, {target};")
    lines.append(f"st.global.b{8 * out.itemsize} [%at], {'%h0' if out.dtype == bool else target};")
    run("\n".join(lines), *arrays, out, threads=128, grid=(-(-len(out) // 128),))
    return out
