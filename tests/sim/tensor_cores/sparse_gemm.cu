// CUTLASS's whole sparse GEMM for Ampere and Ada, in one block, with its parameters built on the device.
#include <cutlass/gemm/device/gemm_sparse.h>

using namespace cutlass;

template <class A, class B, class C, class Arch>
__device__ void multiply(A* a, void* metadata, B* b, C* c) {
  constexpr int SIZE = 64, K = 256, STEP = 64 / sizeof(A);
  using Output = epilogue::thread::LinearCombination<C, 4, C, C>;
  using Gemm = gemm::device::SparseGemm<
      A, layout::RowMajor, B, layout::ColumnMajor, C, layout::RowMajor, C, arch::OpClassTensorOp, Arch,
      gemm::GemmShape<SIZE, SIZE, 2 * STEP>, gemm::GemmShape<32, 32, 2 * STEP>, gemm::GemmShape<16, 8, STEP>,
      Output, gemm::threadblock::GemmIdentityThreadblockSwizzle<>, 3>;
  using Kernel = typename Gemm::GemmKernel;
  auto layout = Gemm::LayoutE::packed({SIZE, K / Gemm::kSparse / Gemm::kElementsPerElementE});
  typename Kernel::Params parameters(
      {SIZE, SIZE, K}, {1, 1, 1}, {a, K / 2}, {b, K}, {c, SIZE}, {c, SIZE},
      {static_cast<typename Gemm::ElementE*>(metadata), layout}, {C(1), C(0)});
  extern __shared__ __align__(1024) char pool[];
  Kernel()(parameters, *reinterpret_cast<typename Kernel::SharedStorage*>(pool));
}
