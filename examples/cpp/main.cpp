// A classifier's last layer, softmax(x @ weight.T + bias), in two generated kernels. It checks itself against the CPU.
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <memory>
#include <random>
#include <stdexcept>
#include <vector>

#include "linear.h"
#include "softmax.h"

namespace {

constexpr int64_t rows = 100, features = 72, classes = 40;

using Host = std::vector<__half>;
using Device = std::unique_ptr<void, decltype(&cudaFree)>;

void check(int code, const char* (*explain)(int)) {
  if (code) throw std::runtime_error(explain(code));
}

void check(cudaError_t status) {
  if (status) throw std::runtime_error(cudaGetErrorString(status));
}

Host random_numbers(int64_t count) {
  static std::mt19937 engine;
  std::normal_distribution<float> normal(0, 0.4f);
  Host numbers(count);
  for (auto& number : numbers) number = __float2half(normal(engine));
  return numbers;
}

Device allocate(int64_t count) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, count * sizeof(__half)));
  return {memory, cudaFree};
}

Device upload(const Host& numbers) {
  Device memory = allocate(numbers.size());
  check(cudaMemcpy(memory.get(), numbers.data(), numbers.size() * sizeof(__half), cudaMemcpyHostToDevice));
  return memory;
}

Host on_the_gpu(const Host& x, const Host& weight, const Host& bias) {
  int64_t shape[2];
  check(linear_shapes(rows, features, classes, shape), linear_error);
  Host result(shape[0] * shape[1]);

  const Device a = upload(x), b = upload(weight), c = upload(bias);
  const Device logits = allocate(result.size()), out = allocate(result.size());
  const int64_t transposed[] = {1, features};  // null strides mean a packed array
  const cudaStream_t stream = nullptr;
  check(linear_launch(a.get(), nullptr, b.get(), transposed, c.get(), nullptr, logits.get(), rows, features, classes, stream),
        linear_error);
  check(softmax_launch(logits.get(), nullptr, out.get(), shape[0], shape[1], stream), softmax_error);
  check(cudaMemcpy(result.data(), out.get(), result.size() * sizeof(__half), cudaMemcpyDeviceToHost));
  return result;
}

std::vector<double> on_the_cpu(const Host& x, const Host& weight, const Host& bias) {
  std::vector<double> result(rows * classes);
  for (int64_t m = 0; m < rows; ++m) {
    double total = 0;
    for (int64_t n = 0; n < classes; ++n) {
      double logit = __half2float(bias[n]);
      for (int64_t k = 0; k < features; ++k) logit += __half2float(x[m * features + k]) * __half2float(weight[n * features + k]);
      total += result[m * classes + n] = std::exp(logit);
    }
    for (int64_t n = 0; n < classes; ++n) result[m * classes + n] /= total;
  }
  return result;
}

}  // namespace

int main() try {
  const Host x = random_numbers(rows * features), weight = random_numbers(classes * features), bias = random_numbers(classes);
  const Host got = on_the_gpu(x, weight, bias);
  const std::vector<double> wanted = on_the_cpu(x, weight, bias);
  const auto is_close = [](__half ours, double theirs) { return std::abs(__half2float(ours) - theirs) < 4e-3; };
  const bool agrees = std::equal(got.begin(), got.end(), wanted.begin(), is_close);
  std::puts(agrees ? "the GPU agrees with the CPU" : "the GPU DIFFERS FROM the CPU");
  return !agrees;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
