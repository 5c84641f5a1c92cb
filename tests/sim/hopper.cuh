// Thin wrappers over the PTX that the simulator's tests use.
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
struct __align__(64) TensorMap { u64 opaque[16]; };

#define DEVICE __device__ __forceinline__
#define KERNEL extern "C" __global__ void
#define MAP const __grid_constant__ TensorMap
#define UNROLL _Pragma("unroll")
#define PTX(text) asm volatile(text ::: "memory")

extern __shared__ __align__(1024) u8 pool[];

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

DEVICE void sync_barrier(int id, int threads) { asm volatile("bar.sync %0, %1;" :: "r"(id), "r"(threads) : "memory"); }
DEVICE void arrive_barrier(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" :: "r"(id), "r"(threads) : "memory");
}
DEVICE void sync_cluster() { PTX("barrier.cluster.arrive.aligned;\n barrier.cluster.wait.aligned;"); }

DEVICE bool elected() {
  u32 result;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(result));
  return result;
}

DEVICE void init(u64* barrier, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(shared_address(barrier)), "r"(count) : "memory");
}
DEVICE void arrive(u64* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(shared_address(barrier)) : "memory");
}
DEVICE void expect(u64* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :: "r"(shared_address(barrier)), "r"(bytes) : "memory");
}
DEVICE void wait(u64* barrier, int parity) {
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
               :: "r"(shared_address(barrier)), "r"(parity) : "memory");
}

DEVICE void load_box(void* tile, const TensorMap& map, int row, int column, u64* barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               :: "r"(shared_address(tile)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(barrier))
               : "memory");
}
DEVICE void store_box(const TensorMap& map, int row, int column, const void* tile) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
               :: "l"(&map), "r"(column), "r"(row), "r"(shared_address(tile)) : "memory");
}

// For a tile of 128-byte rows under the 128-byte swizzle.
DEVICE u64 descriptor(const void* tile) { return (shared_address(tile) & 0x3FFFF) >> 4 | 64ull << 32 | 1ull << 62; }
DEVICE int swizzled(int row, int byte) { return row * 128 + (byte ^ row % 8 * 16); }

// Keeps the compiler from moving these registers' uses across a fence or a wait.
template <int N> DEVICE void pin(float (&values)[N]) {
  UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+f"(values[i]) :: "memory");
}
template <int N> DEVICE void pin(u32 (&values)[N]) {
  UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+r"(values[i]) :: "memory");
}

DEVICE u32 pack_halves(float low, float high) {
  u32 packed;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  return packed;
}
