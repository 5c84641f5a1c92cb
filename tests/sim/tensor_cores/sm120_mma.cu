// One warp's single sparse or block-scaled mma.sync on sm_120a. CuTe's traits say which thread holds what.
#include <cute/tensor.hpp>
#include <cute/atom/mma_traits_sm120_sparse.hpp>

using namespace cute;
using namespace SM120::SPARSE;
using namespace SM120::BLOCKSCALED;

// The registers of a matrix that is stored row-major, with a byte for every SPARSITY elements.
template <class Places, int ROWS, int K, int SPARSITY = 1>
__device__ auto gather(uint8_t* bytes) {
  Tensor values = make_tensor<uint8_t>(Int<size<1>(Places{}) / SPARSITY>{});
  for (int i = 0; i < size(values); ++i) {
    int at = Places{}(threadIdx.x, SPARSITY * i);
    values(i) = bytes[(at % ROWS * K + at / ROWS) / SPARSITY];
  }
  return values;
}

template <class Traits>
__device__ void scatter(float (&d)[4], float* c) {
  for (int i = 0; i < 4; ++i) {
    int at = typename Traits::CLayout{}(threadIdx.x, i);
    c[at % 16 * 8 + at / 16] = d[i];
  }
}

template <class Op, class Traits = MMA_Traits<Op>>
__device__ void sparse(uint8_t* a, uint8_t* metadata, uint8_t* b, float* c) {
  Tensor left = gather<typename Traits::ALayout, 16, 64, 2>(a);
  Tensor right = gather<typename Traits::BLayout, 8, 64>(b);
  Tensor positions = gather<typename Traits::ELayout, 16, 64, 8>(metadata);
  Tensor x = recast<uint32_t>(left);
  Tensor y = recast<uint32_t>(right);
  float d[4];
  Op::fma(d[0], d[1], d[2], d[3], x(0), x(1), x(2), x(3), y(0), y(1), y(2), y(3), 0, 0, 0, 0,
          recast<uint32_t>(positions)(0));
  scatter<Traits>(d, c);
}

template <class Op, class Traits = MMA_Traits<Op>>
__device__ void scaled(uint8_t* a, uint8_t* a_scales, uint8_t* b, uint8_t* b_scales, float* c) {
  Tensor left = gather<typename Traits::ALayout, 16, 32>(a);
  Tensor right = gather<typename Traits::BLayout, 8, 32>(b);
  fp4_shift_A(Op{}, left);
  fp4_shift_B(Op{}, right);
  Tensor x = recast<uint32_t>(left);
  Tensor y = recast<uint32_t>(right);
  float d[4];
  Op::fma(d[0], d[1], d[2], d[3], x(0), x(1), x(2), x(3), y(0), y(1), 0, 0, 0, 0,
          gather<typename Traits::SFALayout, 16, 32, 32>(a_scales)(0),
          gather<typename Traits::SFBLayout, 8, 32, 32>(b_scales)(0));
  scatter<Traits>(d, c);
}
