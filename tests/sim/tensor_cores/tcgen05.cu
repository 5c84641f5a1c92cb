// One block's or one pair's product in tensor memory. CuTe's atoms and traits decide every layout and descriptor.
#include <cute/tensor.hpp>
#include <cute/arch/tmem_allocator_sm100.hpp>
#include <cutlass/arch/barrier.h>
#include <cutlass/layout/matrix.h>
#include <cutlass/gemm/collective/builders/sm1xx_sparse_config.inl>

using namespace cute;
using namespace UMMA;

constexpr int K = 128;
extern __shared__ __align__(1024) char pool[];

template <class Source, class Target>
__device__ void stage(Source source, Target target) {
  for (int i = threadIdx.x; i < size(target); i += 128) target(i) = source(i);
}

template <int ROWS, int COLUMNS, class T>
__device__ auto row_major(T* pointer) {
  return make_tensor(make_gmem_ptr(pointer), Layout<Shape<Int<ROWS>, Int<COLUMNS>>, Stride<Int<COLUMNS>, _1>>{});
}

// The metadata goes through shared memory in the order of CUTLASS's compressor, and from there by tcgen05.cp.
template <class Mma, int BLOCKS>
struct Metadata {
  using Element = typename Mma::ValTypeE;
  using Config = cutlass::Sm1xxGemmSparseConfig<typename Mma::ValTypeA, cutlass::layout::RowMajor, Element>;
  using Atom = typename Config::TensorEAtom;
  static constexpr int OFFSET = 96 << 10;

  static __device__ void stage(uint8_t* rows) {
    for (int i = threadIdx.x; i < 128 * K / 8; i += 128)
      pool[OFFSET + Atom{}(i / (K / 8), i % (K / 8) * 8) / 8] = rows[i];
  }

  static __device__ auto to_tensor_memory(uint32_t address) {
    using Copy = conditional_t<BLOCKS == 1, SM100_UTCCP_128dp128bit_1cta, SM100_UTCCP_128dp128bit_2cta>;
    auto shape = partition_shape_A(Mma{}, Shape<Int<128 * BLOCKS>, Int<K>>{});
    auto layout = tile_to_mma_shape(ComposedLayout<Swizzle<0, 4, 3>, smem_sparse_ptr_flag_bits<8, 8>, Atom>{}, shape);
    Tensor source = make_tensor(make_smem_ptr(recast_ptr<Element>(pool + OFFSET)), layout);
    Tensor target = make_tensor<typename Mma::FrgTypeE>(cute::shape(layout));
    target.data() = address;
    auto copier = make_utccp_copy(Copy{}, recast<uint8_t>(target));
    auto own = copier.get_slice(0);
    Tensor descriptors = get_utccp_smem_desc_tensor<Copy>(own.partition_S(recast<uint8_t>(source)));
    if (elect_one_sync()) copy(copier, descriptors, own.partition_D(recast<uint8_t>(target)));
    return target;
  }
};

template <class Op, class AtomA, class AtomB, class A, class B, class C>
__device__ void multiply(A* a, uint8_t* metadata, B* b, C* c) {
  TiledMMA mma = make_tiled_mma(Op{});
  using Mma = decltype(mma);
  constexpr int M = tile_size<0>(mma), N = tile_size<1>(mma), BLOCKS = size(typename Mma::AtomThrID{});
  constexpr int ROWS = M / BLOCKS, SPARSITY = is_sparse<typename Mma::ValTypeA>::value ? 2 : 1;
  constexpr int STEP = tile_size<2>(mma) / SPARSITY, DEPTH = K / SPARSITY;
  int rank = block_rank_in_cluster(), warp = threadIdx.x / 32;
  ThrMMA own = mma.get_slice(rank);

  Tensor shared_a = make_tensor(make_smem_ptr(recast_ptr<typename Mma::ValTypeA>(pool)),
                                tile_to_mma_shape(AtomA{}, partition_shape_A(mma, Shape<Int<M>, Int<K>>{})));
  Tensor shared_b = make_tensor(make_smem_ptr<B>(pool + (32 << 10)),
                                tile_to_mma_shape(AtomB{}, partition_shape_B(mma, Shape<Int<N>, Int<K>>{})));
  stage(tiled_divide(row_major<ROWS, DEPTH>(a + rank * ROWS * DEPTH), Shape<Int<ROWS>, Int<STEP>>{}),
        recast<A>(shared_a));
  stage(own.partition_B(row_major<N, K>(b)), shared_b);
  if constexpr (SPARSITY == 2) Metadata<Mma, BLOCKS>::stage(metadata + rank * ROWS * K / 8);

  auto* done = reinterpret_cast<uint64_t*>(pool + (98 << 10));
  auto* address = reinterpret_cast<uint32_t*>(done + 1);
  conditional_t<BLOCKS == 1, TMEM::Allocator1Sm, TMEM::Allocator2Sm> allocator;
  if (warp == 0) allocator.allocate(512, address);
  if (threadIdx.x == 0) initialize_barrier(*done, 1);
  tma_store_fence();
  cluster_sync();

  Tensor out = own.partition_C(row_major<M, N>(c));
  Tensor sums = own.make_fragment_C(out);
  sums.data() = *address;
  if (warp == 0 && rank == 0) {
    Tensor left = own.make_fragment_A(shared_a);
    Tensor right = own.make_fragment_B(shared_b);
    auto accumulate = [&](auto for_step) {
      for (int step = 0; step < DEPTH / STEP; ++step) {
        mma.accumulate_ = step ? ScaleOut::One : ScaleOut::Zero;
        gemm(for_step(step), left(_, _, step), right(_, _, step), sums);
      }
    };
    if constexpr (SPARSITY == 2) {
      Tensor positions = Metadata<Mma, BLOCKS>::to_tensor_memory(*address + 256);
      accumulate([&](int step) { return mma.with(positions(_, _, step)); });
    } else {
      accumulate([&](int) { return mma; });
    }
    if constexpr (BLOCKS == 1) cutlass::arch::umma_arrive(done);
    else cutlass::arch::umma_arrive_multicast_2x1SM(done, 3);
  }
  wait_barrier(*done, 0);

  TiledCopy loader = make_tmem_copy(SM100_TMEM_LOAD_16dp256b1x{}, sums);
  ThrCopy part = loader.get_slice(threadIdx.x);
  Tensor values = make_tensor<C>(shape(part.partition_D(out)));
  copy(loader, part.partition_S(sums), values);
  cutlass::arch::fence_view_async_tmem_load();
  copy(values, part.partition_D(out));
  cluster_sync();
  if (warp == 0) allocator.free(*address, 512);
}
