// One warpgroup's sparse product. CuTe's atoms and traits decide every layout and descriptor.
#include <cute/tensor.hpp>
#include <cute/atom/mma_traits_sm90_gmma_sparse.hpp>

using namespace cute;
using namespace SM90::GMMA;
using namespace SM90::GMMA::SPARSE;

template <class Op, class AtomA, class AtomB, class A, class B, class C>
__device__ void multiply(A* a, uint8_t* metadata, B* b, C* c) {
  using Traits = MMA_Traits<Op>;
  constexpr int M = 64, N = size<1>(typename Traits::Shape_MNK{}), K = 256;
  constexpr int STEP = size<2>(typename Traits::Shape_MNK{});
  extern __shared__ __align__(1024) char pool[];
  auto sparse = make_smem_ptr(recast_ptr<typename Traits::ValTypeA>(pool));
  Tensor shared_a = make_tensor(sparse, tile_to_shape(AtomA{}, Shape<Int<M>, Int<K>>{}));
  Tensor shared_b = make_tensor(make_smem_ptr<B>(pool + M * K), tile_to_shape(AtomB{}, Shape<Int<N>, Int<K>>{}));
  Tensor kept = recast<A>(shared_a);
  for (int i = threadIdx.x; i < M * K / 2; i += 128) kept(i / (K / 2), i % (K / 2)) = a[i];
  for (int i = threadIdx.x; i < N * K; i += 128) shared_b(i / K, i % K) = b[i];
  tma_store_fence();
  __syncthreads();

  TiledMMA mma = make_tiled_mma(Op{});
  ThrMMA own = mma.get_slice(threadIdx.x);
  Tensor out = own.partition_C(make_tensor(c, Layout<Shape<Int<M>, Int<N>>, Stride<Int<N>, _1>>{}));
  Tensor left = own.make_fragment_A(own.partition_A(shared_a));
  Tensor right = own.make_fragment_B(own.partition_B(shared_b));
  Tensor sums = own.make_fragment_C(out);
  clear(sums);
  for (int step = 0; step < K / STEP; ++step) {
    Tensor positions = make_tensor<typename Traits::ValTypeE>(Shape<_32, _1>{});
    for (int byte = 0; byte < 4; ++byte) {
      int at = typename Traits::ELayout{}(threadIdx.x, 8 * byte);
      recast<uint8_t>(positions)(byte) = metadata[(at % M * K + step * STEP + at / M) / 8];
    }
    warpgroup_fence_operand(sums);
    warpgroup_arrive();
    gemm(mma, make_zip_tensor(left(_, _, step), positions), right(_, _, step), sums);
    warpgroup_commit_batch();
    warpgroup_wait<0>();
    warpgroup_fence_operand(sums);
  }
  copy(sums, out);
}
