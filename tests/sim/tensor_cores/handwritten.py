"""Two small tcgen05 kernels in PTX, with every fence that the manual asks for."""

import numpy as np
from sim.ptx_text import kernel

from tkdsl.backends import sim

BARRIERS, SHARED = 8192, 8192 + 32  # two mbarriers, then the address of tensor memory
BEFORE, AFTER = "tcgen05.fence::before_thread_sync;", "tcgen05.fence::after_thread_sync;"


def core_matrices(matrix):
    """Unswizzled K-major order: blocks of 8 rows by 16 bytes, with those along k adjacent."""
    return matrix.view("u1").reshape(len(matrix) // 8, 8, -1, 16).transpose(0, 2, 1, 3).ravel()


def descriptor(register, offset, depth_bytes=32):
    fields = offset // 16 | 8 << 16 | depth_bytes // 2 << 32 | 1 << 46
    return f"bfe.u32 %r39, %s, 4, 14; cvt.u64.u32 {register}, %r39; add.u64 {register}, {register}, {fields};"


def instruction_descriptor(rows=128, columns=8, rest=1 << 4):
    """By default, for f16 operands and f32 sums."""
    return rows // 16 << 24 | columns // 8 << 17 | rest


def wait(barrier, parity, scope=""):
    return f"{{ again: mbarrier.try_wait.parity{scope}.shared.b64 %p8, [%s+{barrier}], {parity}; @!%p8 bra again; }}"


def registers(count):
    return "{" + ", ".join(f"%r{index}" for index in range(count)) + "}"


def pipeline(blocks):
    """Twice over, four warps write A and B, a fifth multiplies them, and the four read D. A line has one job."""
    group, ready, done, columns = f"cta_group::{blocks}", BARRIERS, BARRIERS + 8, 8 * blocks
    meet = "bar.sync 0;" if blocks == 1 else "barrier.cluster.arrive; barrier.cluster.wait;"
    multicast = ("", "") if blocks == 1 else (".multicast::cluster", ", %h0")
    body = f""".reg .b32 %base, %own, %step, %row, %rank, %ready;
        mov.u32 %rank, %cluster_ctarank; mov.u16 %h0, 3; mov.u32 %step, 0;
        setp.ge.u32 %p0, %t, 128; setp.eq.u32 %p1, %t, 128; setp.lt.u32 %p2, %t, 64;
        @%p0 tcgen05.alloc.{group}.sync.aligned.shared::cta.b32 [%s+{BARRIERS + 16}], 32;
        @%p1 mbarrier.init.shared.b64 [%s+{ready}], {128 * blocks}; @%p1 mbarrier.init.shared.b64 [%s+{done}], 1;
        {meet}
        ld.shared.u32 %base, [%s+{BARRIERS + 16}];
        @%p0 bra ISSUE;
        and.b32 %own, %t, 96; mad.lo.u32 %own, %own, 65536, %base; mapa.shared::cluster.u32 %ready, %s, 0;
    COMPUTE:
        mad.lo.u32 %row, %step, {blocks}, %rank; mad.lo.u32 %r20, %row, 64, %t; mad.lo.u32 %row, %row, 128, %t;
        mad.wide.u32 %at, %r20, 4, %a1; mad.lo.u32 %r20, %t, 4, %s;
        @%p2 ld.global.b32 %r21, [%at]; @%p2 st.shared.b32 [%r20], %r21;
        fence.proxy.async;
        mad.wide.u32 %at, %row, 32, %a0; {" ".join(f"ld.global.b32 %r{j}, [%at+{4 * j}];" for j in range(8))}
        tcgen05.st.sync.aligned.32x32b.x8.b32 [%own+16], {registers(8)};
        tcgen05.wait::st.sync.aligned;
        {BEFORE}
        mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%ready+{ready}];
        {wait(done, "%step")}
        {AFTER}
        tcgen05.ld.sync.aligned.32x32b.x{columns}.b32 {registers(columns)}, [%own];
        tcgen05.wait::ld.sync.aligned;
        mad.wide.u32 %at, %row, {4 * columns}, %a2;
        {" ".join(f"st.global.b32 [%at+{4 * j}], %r{j};" for j in range(columns))}
        add.u32 %step, %step, 1; setp.lt.u32 %p3, %step, 2; @%p3 bra COMPUTE;
        bra END;
    ISSUE:
        setp.eq.and.u32 %p1, %rank, 0, %p1; @!%p1 bra END;
        {descriptor("%d0", 0)} mov.b32 %r0, {instruction_descriptor(128 * blocks, columns)};
    MULTIPLY:
        {wait(ready, "%step", ".acquire.cluster")}
        {AFTER}
        tcgen05.mma.{group}.kind::f16 [%base], [%base+16], %d0, %r0, 0;
        add.u32 %r1, %s, {done};
        tcgen05.commit.{group}.mbarrier::arrive::one.shared::cluster{multicast[0]}.b64 [%r1]{multicast[1]};
        add.u32 %step, %step, 1; setp.lt.u32 %p3, %step, 2; @%p3 bra MULTIPLY;
    END:
        {meet}
        @%p0 tcgen05.dealloc.{group}.sync.aligned.b32 %base, 32;"""
    return kernel(body, 3, target="sm_100a")


def check_pipeline(ptx, blocks, **options):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, (2, rows * blocks, 16)).astype("f2") for rows in (128, 8))
    out, staged = np.zeros((2, 128 * blocks, 8 * blocks), "f4"), core_matrices(b.reshape(-1, 16))
    record = sim.launch(ptx, "k", (blocks,), (160,), [a, staged, out], SHARED, (blocks,), **options)
    np.testing.assert_array_equal(out, a.astype(float) @ b.astype(float).mT)
    return record


def single_issue(work):
    """Fill shared memory and 32 columns from %base, have thread 0 issue some work, and read the columns back."""
    stage = "ld.global.v4.b32 {0}, [%at+{1}]; st.shared.v4.b32 [%r38+{1}], {0};"
    body = f""".reg .b32 %base, %own; setp.lt.u32 %p0, %t, 32; setp.eq.u32 %p1, %t, 0;
        @%p0 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%s+{BARRIERS + 16}], 32;
        @%p1 mbarrier.init.shared.b64 [%s+{BARRIERS}], 1;
        mad.wide.u32 %at, %t, 16, %a0; mad.lo.u32 %r38, %t, 16, %s;
        {" ".join(stage.format(registers(4), offset) for offset in range(0, BARRIERS, 2048))}
        fence.proxy.async; bar.sync 0;
        ld.shared.u32 %base, [%s+{BARRIERS + 16}]; and.b32 %own, %t, 96; mad.lo.u32 %own, %own, 65536, %base;
        mad.wide.u32 %at, %t, 128, %a1; {" ".join(f"ld.global.b32 %r{j}, [%at+{4 * j}];" for j in range(32))}
        tcgen05.st.sync.aligned.32x32b.x32.b32 [%own], {registers(32)};
        tcgen05.wait::st.sync.aligned; {BEFORE} bar.sync 0; {AFTER}
        @!%p1 bra ISSUED;
        {work}
        add.u32 %r38, %s, {BARRIERS}; tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%r38];
    ISSUED:
        {wait(BARRIERS, 0)} {AFTER}
        tcgen05.ld.sync.aligned.32x32b.x32.b32 {registers(32)}, [%own];
        tcgen05.wait::ld.sync.aligned; {" ".join(f"st.global.b32 [%at+{4 * j}], %r{j};" for j in range(32))}
        bar.sync 0;
        @%p0 tcgen05.dealloc.cta_group::1.sync.aligned.b32 %base, 32;"""
    return kernel(body, 2, target="sm_100a")


def issue(work, a=None, b=None, words=None):
    """The work finds the descriptors of A in %d0 and of B in %d1. Give tensor memory afterwards, and the record."""
    shared, words = np.zeros(BARRIERS, "u1"), np.zeros((128, 32), "u4") if words is None else words
    descriptors = ""
    for register, offset, matrix in (("%d0", 0, a), ("%d1", 4096, b)):
        matrix = np.zeros((8, 32), "u1") if matrix is None else matrix
        shared[offset : offset + matrix.nbytes] = core_matrices(matrix)
        descriptors += descriptor(register, offset, matrix[0].nbytes)
    record = sim.launch(single_issue(descriptors + work), "k", (1,), (128,), [shared, words], SHARED)
    return words, record
