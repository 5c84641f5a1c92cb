"""Sparse MMAs on PTX that is written by hand, in the layouts that CUTLASS's cases confirm."""

import numpy as np
import pytest
from sim.ptx_text import run
from sim.tensor_cores.handwritten import core_matrices, descriptor, instruction_descriptor, issue, registers
from sim.tensor_cores.operands import sparse_operand

from tkdsl.errors import BackendError

FORMS = [("f16", 0), ("f16", 1), ("s8", 0)]


def metadata_registers(metadata, selector):
    """Threads that the selector leaves out hold zeros, which are invalid."""
    warp, g, t = np.unravel_index(np.arange(2 * len(metadata)), (len(metadata) // 16, 8, 4))
    row = 16 * warp + g
    if metadata.shape[1] == 8:
        return metadata.view("u4")[row + 8 * (t % 2), t // 2]
    halves = metadata.view("u2").astype("u4")
    return np.where(t // 2 == selector, halves[row, t % 2] | halves[row + 8, t % 2] << 16, 0).astype("u4")


def by_mma(name, selector, a, metadata, b):
    (g, t), sums = np.divmod(np.arange(32), 4), "f32" if name == "f16" else "s32"
    columns = [a.view("u4")[g + 8 * (r % 2), t + 4 * (r // 2)] for r in range(4)]
    columns += [*(b.view("u4")[g, t + 4 * r] for r in range(4)), metadata_registers(metadata, selector)]
    body = f"""mad.wide.u32 %at, %t, 36, %a0; {" ".join(f"ld.global.b32 %r{j}, [%at+{4 * j}];" for j in range(9))}
        mma.sp::ordered_metadata.sync.aligned.m16n8k{b.shape[1]}.row.col.{sums}.{name}.{name}.{sums}
            {registers(4)}, {registers(4)}, {{%r4, %r5, %r6, %r7}}, {{0, 0, 0, 0}}, %r8, {selector};
        mad.wide.u32 %at, %t, 16, %a1; st.global.v4.b32 [%at], {registers(4)};"""
    record = run(body, np.stack(columns, 1), out := np.zeros((8, 4, 2, 2), "u4"))
    return out.transpose(2, 0, 1, 3).reshape(16, 8), record


def by_wgmma(name, selector, a, metadata, b):
    types, immediates = ("f32.f16.f16", ", 1, 1, 0, 0") if name == "f16" else ("s32.s8.s8", "")
    shared = np.concatenate([core_matrices(a), np.resize(core_matrices(b), 2048)])
    stage = "ld.global.v4.b32 {0}, [%at+{1}]; st.shared.v4.b32 [%r4+{1}], {0};"
    body = f"""mad.wide.u32 %at, %t, 16, %a0; mad.lo.u32 %r4, %t, 16, %s;
        {stage.format(registers(4), 0)} {stage.format(registers(4), 2048)}
        mad.wide.u32 %at, %t, 4, %a1; ld.global.b32 %r8, [%at]; {descriptor("%d0", 0)} {descriptor("%d1", 2048, 64)}
        fence.proxy.async; bar.sync 0; wgmma.fence.sync.aligned;
        wgmma.mma_async.sp.sync.aligned.m64n8k{b.shape[1]}.{types} {registers(4)}, %d0, %d1, %r8, {selector},
            0{immediates};
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
        mad.wide.u32 %at, %t, 16, %a2; st.global.v4.b32 [%at], {registers(4)};"""
    out = np.zeros((4, 8, 4, 2, 2), "u4")
    record = run(body, shared, metadata_registers(metadata, selector), out, threads=128, shared=4096)
    return out.transpose(0, 3, 1, 2, 4).reshape(64, 8), record


def by_tcgen05(name, selector, a, metadata, b):
    words, lane = np.zeros((128, 32), "u4"), np.arange(128)
    if name == "f16":
        halves, row, half = metadata.view("u2").astype("u4"), lane // 16 * 16 + lane % 8, lane // 8 % 2
        words[:, 16 + selector] = halves[row, half] | halves[row + 8, half] << 16
    else:
        words[:, 16:18] = metadata.view("u4")
    kind, types = ("f16", 1 << 4) if name == "f16" else ("i8", 2 << 4 | 1 << 7 | 1 << 10)
    work = f"""mov.b32 %r0, {instruction_descriptor(rest=types | 1 << 2 | selector)};
        tcgen05.mma.sp.cta_group::1.kind::{kind} [%base], %d0, %d1, [%base+16], %r0, 0;"""
    words, record = issue(work, a, b, words)
    return words[:, :8], record


ROWS = {by_mma: 16, by_wgmma: 64, by_tcgen05: 128}
every_instruction = pytest.mark.parametrize("multiply", ROWS)


def operands(multiply, name):
    dtype, depth = ("f2", 32) if name == "f16" else ("i1", 64)
    return *sparse_operand(dtype, ROWS[multiply], depth), np.random.default_rng(1).integers(1, 9, (8, depth)).astype(
        dtype
    )


@every_instruction
@pytest.mark.parametrize(("name", "selector"), FORMS)
def test_matches_the_dense_product(multiply, name, selector):
    a, metadata, dense, b = operands(multiply, name)
    sums, record = multiply(name, selector, a, metadata, b)
    np.testing.assert_array_equal(sums.view("f4" if name == "f16" else "i4"), dense @ b.T)
    assert record.flops == 2 * dense.size * len(b)


@every_instruction
def test_an_infinity_reaches_only_the_rows_that_keep_its_column(multiply):
    a, metadata, dense, b = operands(multiply, "f16")
    want = dense @ b.T
    want[:, 2], b[2, 5] = np.where(dense[:, 5], np.copysign(np.inf, dense[:, 5]), want[:, 2]), np.inf
    np.testing.assert_array_equal(multiply("f16", 0, a, metadata, b)[0].view("f4"), want)


@every_instruction
@pytest.mark.parametrize("nibble", [0, 5, 6, 15])
def test_positions_must_ascend(multiply, nibble):
    a, metadata, _, b = operands(multiply, "f16")
    metadata[9, 2] = 4 | nibble << 4
    with pytest.raises(BackendError, match=r"PTX line .* row 9, columns 20 to 23, .* do not ascend"):
        multiply("f16", 0, a, metadata, b)


@every_instruction
@pytest.mark.parametrize(("name", "selector"), [("f16", 2), ("s8", 1)])
def test_a_selector_out_of_range_raises(multiply, name, selector):
    a, metadata, _, b = operands(multiply, name)
    with pytest.raises(BackendError, match="sparsity selector must be 0"):
        multiply(name, selector, a, metadata, b)
