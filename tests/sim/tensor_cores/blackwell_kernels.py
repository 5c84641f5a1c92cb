"""Triton and Gluon programs for Blackwell's tensor cores."""

import triton
import triton.language as tl
from sim.triton_kernels import row_major
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell
from triton.experimental.gluon.language.nvidia.blackwell import mbarrier, tma


@triton.jit
def tile_at(pointer, start, stride, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.load(pointer + start + tl.arange(0, ROWS)[:, None] * stride + tl.arange(0, COLUMNS)[None, :])


@triton.jit
def scaled_kernel(a, b, a_scales, b_scales, c, SHAPE: tl.constexpr, TYPES: tl.constexpr, BLOCK: tl.constexpr):
    """Both operands are stored K-major, and their scales row-major."""
    M: tl.constexpr = SHAPE[0]
    N: tl.constexpr = SHAPE[1]
    K: tl.constexpr = SHAPE[2]
    A_RUN: tl.constexpr = 64 if TYPES[0] == "e2m1" else 128
    B_RUN: tl.constexpr = 64 if TYPES[1] == "e2m1" else 128
    SCALES: tl.constexpr = 128 // BLOCK
    acc = tl.zeros((M, N), tl.float32)
    for step in range(K // 128):
        x = tile_at(a, step * A_RUN, K // 128 * A_RUN, M, A_RUN)
        y = tile_at(b, step * B_RUN, K // 128 * B_RUN, N, B_RUN)
        x_scales = tile_at(a_scales, step * SCALES, K // BLOCK, M, SCALES)
        y_scales = tile_at(b_scales, step * SCALES, K // BLOCK, N, SCALES)
        acc = tl.dot_scaled(x, x_scales, TYPES[0], y.T, y_scales, TYPES[1], acc)
    tl.store(c + tl.arange(0, M)[:, None] * N + tl.arange(0, N)[None, :], acc)


@gluon.jit
def read(pointer, LAYOUT: gl.constexpr, SHAPE: gl.constexpr):
    return gl.load(pointer + row_major(LAYOUT, SHAPE[1], SHAPE[0]))


@gluon.jit
def write(pointer, memory, VARIANT: gl.constexpr = "32x32b"):
    layout: gl.constexpr = memory.get_reg_layout(instr_variant=VARIANT)
    gl.store(pointer + row_major(layout, memory.shape[1], memory.shape[0]), memory.load(layout))


@gluon.jit
def fill(memory, pointer, VARIANT: gl.constexpr = "32x32b"):
    memory.store(read(pointer, memory.get_reg_layout(instr_variant=VARIANT), memory.shape))


@gluon.jit
def stage(pointer, SHAPE: gl.constexpr, SHARED: gl.constexpr, CGA: gl.constexpr):
    plain: gl.constexpr = gl.BlockedLayout([1, 8], [16, 2], [4, 1], [1, 0], cga_layout=CGA)
    return gl.allocate_shared_memory(pointer.dtype.element_ty, SHAPE, SHARED, read(pointer, plain, SHAPE))


@gluon.jit
def new_barrier(COUNT: gl.constexpr = 1, PAIRED: gl.constexpr = False):
    barrier = mbarrier.allocate_mbarrier(two_ctas=PAIRED)
    mbarrier.init(barrier, count=COUNT)
    return barrier


@gluon.jit
def round_trip_kernel(x, out, SHAPE: gl.constexpr, LAYOUT: gl.constexpr, STORE: gl.constexpr, LOAD: gl.constexpr):
    """Into tensor memory by one shape of access, and out by another."""
    memory = blackwell.allocate_tensor_memory(x.dtype.element_ty, SHAPE, LAYOUT)
    fill(memory, x, STORE)
    write(out, memory, LOAD)


@gluon.jit
def copy_kernel(x, out, SHAPE: gl.constexpr, SHARED: gl.constexpr):
    memory = blackwell.allocate_tensor_memory(gl.float32, SHAPE, blackwell.TensorMemoryLayout(SHAPE, 1))
    tile, done = stage(x, SHAPE, SHARED, []), new_barrier()
    blackwell.fence_async_shared()
    blackwell.tcgen05_copy(tile, memory)
    blackwell.tcgen05_commit(done)
    mbarrier.wait(done, 0)
    write(out, memory)


@gluon.jit
def staged_kernel(a, b, c, A: gl.constexpr, B: gl.constexpr, D: gl.constexpr, VARIANT: gl.constexpr):
    """Operands arrive by ordinary stores. Each constant has a shape, a layout and more: see `blackwell_cases.Tile`."""
    acc = blackwell.allocate_tensor_memory(c.dtype.element_ty, D.shape, D.layout)
    if A.in_tensor_memory:
        x = blackwell.allocate_tensor_memory(a.dtype.element_ty, A.shape, A.layout)
        fill(x, a)
    else:
        x = stage(a, A.shape, A.layout, A.cga)
    y, done = stage(b, B.shape, B.layout, B.cga), new_barrier()
    if A.is_transposed:
        x = x.permute((1, 0))
    if B.is_transposed:
        y = y.permute((1, 0))
    blackwell.fence_async_shared()
    if gl.num_ctas() > 1:
        blackwell.cluster.barrier()
    blackwell.tcgen05_mma(x, y, acc, use_acc=False, mbarriers=[done])
    mbarrier.wait(done, 0)
    write(c, acc, VARIANT)


@gluon.jit
def cluster_kernel(a, b, c, STEPS: gl.constexpr, D: gl.constexpr, MULTICAST: gl.constexpr):
    """TMA refills one stage, for a pair or for blocks that share an operand, as each commit frees it."""
    PAIRED: gl.constexpr = D.layout.two_ctas
    DEPTH: gl.constexpr = a.block_type.shape[1]
    x = gl.allocate_shared_memory(a.dtype, a.block_type.shape, a.layout)
    y = gl.allocate_shared_memory(b.dtype, b.block_type.shape, b.layout)
    acc = blackwell.allocate_tensor_memory(gl.float32, D.shape, D.layout)
    full = new_barrier(1, PAIRED)
    empty = new_barrier(blackwell.tcgen05_mma_barrier_count([x, y], MULTICAST, PAIRED))
    blackwell.cluster.barrier()  # the stage lies where tcgen05.alloc wrote its address
    for step in range(STEPS):
        mbarrier.expect(full, a.nbytes_per_cta + b.nbytes_per_cta)
        tma.async_load(a, [0, step * DEPTH], full, x, multicast=MULTICAST)
        tma.async_load(b, [step * DEPTH, 0], full, y, multicast=MULTICAST)
        mbarrier.wait(full, step & 1, deps=[x, y])
        blackwell.tcgen05_mma(x, y, acc, use_acc=step > 0, multicast=MULTICAST, mbarriers=[empty])
        mbarrier.wait(empty, step & 1, deps=[x, y])
    write(c, acc)


@gluon.jit
def copied_scales(pointer, SCALES: gl.constexpr):
    dtype: gl.constexpr = pointer.dtype.element_ty
    plain: gl.constexpr = gl.BlockedLayout([1, 4], [32, 1], [4, 1], [1, 0], cga_layout=SCALES.cga)
    tile = gl.allocate_shared_memory(dtype, SCALES.shape, SCALES.layout, read(pointer, plain, SCALES.shape))
    return tile, blackwell.allocate_tensor_memory(dtype, SCALES.shape, blackwell.TensorMemoryScalesLayout(SCALES.cga))


@gluon.jit
def copied_scales_kernel(a, b, a_scales, b_scales, c, TILES: gl.constexpr, TYPES: gl.constexpr):
    """The scales reach tensor memory by tcgen05.cp. `TILES` describes the five arrays."""
    acc = blackwell.allocate_tensor_memory(gl.float32, TILES.d.shape, TILES.d.layout)
    x, y = stage(a, TILES.a.shape, TILES.a.layout, TILES.a.cga), stage(b, TILES.b.shape, TILES.b.layout, TILES.b.cga)
    x_tile, x_scales = copied_scales(a_scales, TILES.a_scales)
    y_tile, y_scales = copied_scales(b_scales, TILES.b_scales)
    done = new_barrier()
    blackwell.fence_async_shared()
    if gl.num_ctas() > 1:
        blackwell.cluster.barrier()
    blackwell.tcgen05_copy(x_tile, x_scales)
    blackwell.tcgen05_copy(y_tile, y_scales)
    blackwell.tcgen05_mma_scaled(
        x, y.permute((1, 0)), acc, x_scales, y_scales, TYPES[0], TYPES[1], use_acc=False, mbarriers=[done]
    )
    mbarrier.wait(done, 0)
    write(c, acc)
