// The fixed `tcgen05` wrappers, in sections like those of prelude.cuh, which they follow.
//: tcgen05_fence_before
// Orders this thread's accesses to tensor memory before a signal to another thread, or after a wait for one.
DEVICE void tcgen05_fence_before() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }
//: tcgen05_fence_after
DEVICE void tcgen05_fence_after() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }
//: tcgen05_wait_stores
DEVICE void tcgen05_wait_stores() { asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory"); }
//: tcgen05_alloc
// One warp allocates, and leaves the address in shared memory. In a pair, one warp of each block does.
template <int Blocks, int Columns> DEVICE void tcgen05_alloc(int offset) {
  asm volatile("tcgen05.alloc.cta_group::%1.sync.aligned.shared::cta.b32 [%0], %2;" ::"r"(address(offset)), "n"(Blocks), "n"(Columns) : "memory");
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::%0.sync.aligned;" ::"n"(Blocks));
}
//: tcgen05_dealloc
template <int Blocks, int Columns> DEVICE void tcgen05_dealloc(unsigned start) {
  asm volatile("tcgen05.dealloc.cta_group::%1.sync.aligned.b32 %0, %2;" ::"r"(start), "n"(Blocks), "n"(Columns) : "memory");
}
//: tcgen05_commit
// Arrives at an mbarrier once this thread's MMAs have finished: at the same place in each of Peers blocks.
template <int Blocks, int Peers> DEVICE void tcgen05_commit(unsigned barrier) {
  if constexpr (Peers == 1) asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(barrier) : "memory");
  else asm volatile("tcgen05.commit.cta_group::%1.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], %2;"
                    ::"r"(barrier), "n"(Blocks), "h"((unsigned short)((1 << Peers) - 1)) : "memory");
}
//: tcgen05_descriptor
template <int W, int PanelBytes> DEVICE uint64 tcgen05_descriptor(int offset) { return descriptor<W, PanelBytes>(offset) | 1ull << 46; }
//: tcgen05_offset
// Where a row's word lies in a matrix of Words words a row. Blocks of Rows rows follow each other along the columns.
template <int Rows, int Words> DEVICE unsigned tcgen05_offset(unsigned row, unsigned word) {
  const unsigned lane = Rows == 128 ? row % 128 : row % 64 / 16 * 32 + row % 16;
  return (lane << 16) + row / Rows * Words + word;
}
