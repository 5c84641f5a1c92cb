// The definitions that a generated file may need. Each starts at a `//:` line that names it; only those in use are
// copied, in this order.
//: half
#include <cuda_fp16.h>
//: bfloat16
#include <cuda_bf16.h>
using bfloat16 = __nv_bfloat16;
//: DEVICE
#define DEVICE __device__ __forceinline__
//: UNROLLED
#define UNROLLED _Pragma("unroll")
//: ROLLED
#define ROLLED _Pragma("unroll 1")
//: ON_TARGET
// An architecture-specific kernel traps on any other target:
// `nvcc -arch=sm_90a` also assembles the kernel for plain sm_90, which lacks some of its instructions.
#if defined(__CUDA_ARCH__) && !defined(__CUDACC_RTC__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL) && \
    !defined(__CUDA_ARCH_FEAT_SM100_ALL) && !defined(__CUDA_ARCH_FEAT_SM120_ALL)
#define ON_TARGET if (true) return __trap()
#else
#define ON_TARGET
#endif
//: INF
#define INF __int_as_float(0x7f800000)
//: int64
using int64 = long long;
//: uint64
using uint64 = unsigned long long;
//: least
template <class A, class B> DEVICE auto least(A a, B b) { return a < b ? a : b; }
//: greatest
template <class A, class B> DEVICE auto greatest(A a, B b) { return a > b ? a : b; }
//: clamp
template <class T> DEVICE int clamp(T x) { return int(least(greatest(x, -(1 << 30)), (1 << 30) + (1 << 29))); }
//: unsigned_nan
DEVICE double unsigned_nan(double x) { return x != x ? __longlong_as_double(0x7FF8ll << 48) : x; }
//: fail_check
// A device-side assertion.
// PTX's system call behind `assert`, which NDEBUG must not remove. Only NVRTC declares it.
#ifndef __CUDACC_RTC__
extern "C" __device__ void __assertfail(const char*, const char*, unsigned, const char*, size_t);
#endif
DEVICE void fail_check(const char* message, const char* file, unsigned line, const char* function) {
  __assertfail(message, file, line, function, 1);
}
//: within
DEVICE bool within(int64 index, int64 size) { return uint64(index) < uint64(size); }
//: bit_cast
template <class To, class From> DEVICE To bit_cast(From from) {
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}
//: byte_to_float
// The magic-number conversion: adding to a large float's low bits avoids the slow conversion unit.
DEVICE float byte_to_float(int x) { return __int_as_float(0x4B400000 + x) - 12582912.0f; }
//: byte_to_half
DEVICE half byte_to_half(int x) { return __hsub_rn(__ushort_as_half(0x6600 + x), __ushort_as_half(0x6600)); }
//: field
template <class T, int Bits> DEVICE T field(unsigned word, int shift) {
  return T(-1) < T(1) ? int(word << (32 - Bits - shift)) >> (32 - Bits) : int(word >> shift & ((1 << Bits) - 1));
}
//: fields_to_floats
// The fields at bits `low` and `16 + high`, as 16-bit floats. Each becomes some mantissa bits of a constant, with its
// sign bit flipped if it has one, and one packed subtraction then takes that constant from both.
template <int Bits, bool Signed, bool IsHalf, class T> DEVICE void fields_to_floats(T* to, unsigned both, int low, int high) {
  constexpr unsigned mask = (1 << Bits) - 1, sign = Signed ? 1 << (Bits - 1) : 0, magic = IsHalf ? 0x6400 : 0x4300, unit = IsHalf ? 0x400 : 0x80;
  const unsigned offsets = (magic - low * unit) | sign << low | ((magic - high * unit) | sign << high) << 16;
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(both) : "r"(mask << low | mask << high << 16), "r"(offsets));  // (a & b) ^ c
  if constexpr (IsHalf) asm("sub.f16x2 %0, %0, %1;" : "+r"(both) : "r"(offsets));
#if __CUDA_ARCH__ >= 900
  else asm("sub.bf16x2 %0, %0, %1;" : "+r"(both) : "r"(offsets));
#else
  else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(both) : "r"(0x3F803F80), "r"(offsets | 0x80008000));
#endif
  memcpy(static_cast<void*>(to), &both, 4);
}
//: field_pair
// The two neighbours from bit `shift` on.
template <int Bits, bool Signed, bool IsHalf, class T> DEVICE void field_pair(T* to, unsigned word, unsigned shift) {
  constexpr int gap = IsHalf ? Bits : 0;  // A half has room for the second field to stay where it is in its byte.
  if (Bits < 4) word >>= shift, shift = 0;
  const unsigned both = __byte_perm(word, word >> (Bits - gap), shift / 8 * 0x101 + (gap ? 0 : 0x400));
  fields_to_floats<Bits, Signed, IsHalf>(to, both, 0, gap);
}
//: distant_pair
// The fields at bit `shift` of each half of a word. Those that fit in a mantissa together share one shift.
template <int Bits, bool Signed, bool IsHalf, class T> DEVICE void distant_pair(T* to, unsigned word, int shift) {
  const int within = shift % (IsHalf ? 8 : 4);
  fields_to_floats<Bits, Signed, IsHalf>(to, word >> (shift - within), within, within);
}
//: pair_across
// Of the 16-bit elements in these words, the j-th of each half.
template <int N> DEVICE unsigned pair_across(const unsigned (&words)[N], int j) {
  return __byte_perm(words[j / 2], words[(N + j) / 2], j % 2 ? 0x7632 : 0x5410);
}
//: opaque
// The C compiler cannot see where the result came from, so it keeps it in a register and does not compute it again.
DEVICE unsigned opaque(unsigned x) {
  asm volatile("" : "+r"(x));
  return x;
}
template <class T> DEVICE const T* opaque(const T* x) {
  asm volatile("" : "+l"(x));
  return x;
}
//: HoistedRow
// ptxas would work both members out again in every iteration, but it cannot see through a shuffle.
template <class T> struct HoistedRow {
  const T* start;
  unsigned length;

  DEVICE void set(const T* pointer, unsigned elements) {
    start = reinterpret_cast<const T*>(__shfl_sync(~0u, uint64(pointer), threadIdx.x % 32));
    length = __shfl_sync(~0u, elements, threadIdx.x % 32);
  }
  DEVICE T at(unsigned position) const { return position < length ? start[position] : T{}; }
};
//: is_normal
DEVICE bool is_normal(float x) { return fabsf(x) >= 0x1p-126f && fabsf(x) < INF; }
//: Float8
// Conversions round to nearest even and saturate. Before sm_89 they are done in software.
template <int Mantissa> struct Float8 {
  unsigned char bits;

  Float8() = default;
  explicit DEVICE Float8(float x) : bits(pair(x, x)) {}
  explicit DEVICE operator float() const { return float(widened()); }
  DEVICE half widened() const {
    if (Mantissa == 2) return __ushort_as_half(bits << 8);
#if __CUDA_ARCH__ >= 890
    unsigned both;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(both) : "h"((unsigned short)bits));
    return __ushort_as_half(both);
#else
    const unsigned short moved = (bits & 127) == 127 ? 0x7FFF : (bits & 127) << 7 | (bits & 128) << 8;
    return __hmul_rn(__ushort_as_half(moved), half(256.0f));
#endif
  }
  static DEVICE unsigned pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
    unsigned short both;
    if (Mantissa == 2) asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(both) : "f"(high), "f"(low));
    else asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(both) : "f"(high), "f"(low));
    return both;
#else
    return in_software(low) | in_software(high) << 8;
#endif
  }
  static DEVICE unsigned in_software(float x) {
    constexpr int least_exponent = Mantissa == 2 ? 127 - 14 : 127 - 6;
    const float size = fminf(fabsf(x), Mantissa == 2 ? 57344.0f : 448.0f);
    const int exponent = greatest(__float_as_int(size) >> 23, least_exponent);
    const int large = (exponent + 23 - Mantissa) << 23;  // Adding it rounds at the last kept bit.
    const int code = ((exponent - least_exponent) << Mantissa) + __float_as_int(size + __int_as_float(large)) - large;
    return x != x ? 127 : __float_as_uint(x) >> 31 << 7 | code;
  }
};
//: e4m3
using e4m3 = Float8<3>;
//: e5m2
using e5m2 = Float8<2>;
//: floor_div
// Rounds down, and gives 0 on division by zero.
template <class A, class B> DEVICE auto floor_div(A a, B b) -> decltype(a / b) {
  if (b == 0) return 0;
  if (B(-1) < B(1) && b == B(-1)) return 0ull - a;
  return a / b - (a % b != 0 && (a < A(1)) != (b < B(1)));
}
//: floor_mod
template <class T> DEVICE T floor_mod(T a, T b) { return b == 0 ? T(0) : T(uint64(a) - uint64(floor_div(a, b)) * b); }
//: call_fmod
// Inlined for each of a thread's elements, its loops take a minute to compile.
template <class T> __device__ __noinline__ T call_fmod(T a, T b) { return fmod(a, b); }
//: float_mod
template <class T> DEVICE T float_mod(T a, T b) {
  const T rest = call_fmod(a, b);
  return rest == 0 ? copysign(T(0), b) : (rest < 0) != (b < 0) ? rest + b : rest;
}
//: float_floor_div
template <class T> DEVICE T float_floor_div(T a, T b) {
  const T rest = call_fmod(a, b);
  return b == 0 ? a / b : rint((a - rest) / b) - T(rest != 0 && (rest < 0) != (b < 0));
}
//: shift_left
template <class T> DEVICE T shift_left(T a, T n) { return uint64(n) < 8 * sizeof(T) ? T(uint64(a) << n) : T(0); }
//: shift_right
template <class T> DEVICE T shift_right(T a, T n) { return uint64(n) < 8 * sizeof(T) ? T(a >> n) : T(a < T(1) && a ? -1 : 0); }
//: saturate
template <class T, class F> DEVICE T saturate(F x, T low, T high) {
#ifdef __CUDA_ARCH__  // `cvt` saturates by itself, and turns NaN into 0.
  if constexpr (sizeof(F) == 4 && sizeof(T) < 4) return T(least(greatest(__float2int_rz(x), int(low)), int(high)));
#endif
  return x != x ? T(0) : x <= F(low) ? low : x >= F(high) ? high : T(x);
}
//: maximum
DEVICE float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
//: minimum
DEVICE float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
//: maximum64
DEVICE double maximum64(double a, double b) { return a > b || a != a ? a : b; }
//: minimum64
DEVICE double minimum64(double a, double b) { return a < b || a != a ? a : b; }
//: fast_exp2
DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
//: fast_exp
DEVICE float fast_exp(float x) { return fast_exp2(__fmul_rn(x, 1.44269504f)); }
//: floats
// Two elements for one `.f32x2` instruction. Other targets take them one at a time.
DEVICE float2 floats(float x, float y) { return {x, y}; }
DEVICE float2 floats(float both) { return {both, both}; }
//: set_floats
DEVICE void set_floats(float* to, float2 from) { to[0] = from.x, to[1] = from.y; }
//: PAIRED
#if __CUDA_ARCH__ == 1000
#define PAIRED(op) asm("{\n.reg .b64 a, b;\nmov.b64 a, {%0, %1};\nmov.b64 b, {%2, %3};\n" #op ".rn.f32x2 a, a, b;\nmov.b64 {%0, %1}, a;\n}" \
                       : "+f"(a.x), "+f"(a.y) : "f"(b.x), "f"(b.y))
#else
#define PAIRED(op) a = {__f##op##_rn(a.x, b.x), __f##op##_rn(a.y, b.y)}
#endif
//: add2
DEVICE float2 add2(float2 a, float2 b) { PAIRED(add); return a; }
//: sub2
DEVICE float2 sub2(float2 a, float2 b) { PAIRED(sub); return a; }
//: mul2
DEVICE float2 mul2(float2 a, float2 b) { PAIRED(mul); return a; }
//: fma2
DEVICE float2 fma2(float2 a, float2 b, float2 c) {
#if __CUDA_ARCH__ == 1000
  asm("{\n.reg .b64 a, b, c;\nmov.b64 a, {%0, %1};\nmov.b64 b, {%2, %3};\nmov.b64 c, {%4, %5};\n"
      "fma.rn.f32x2 a, a, b, c;\nmov.b64 {%0, %1}, a;\n}" : "+f"(a.x), "+f"(a.y) : "f"(b.x), "f"(b.y), "f"(c.x), "f"(c.y));
  return a;
#else
  return {__fmaf_rn(a.x, b.x, c.x), __fmaf_rn(a.y, b.y, c.y)};
#endif
}
//: maximum2
// On sm_100, ptxas joins each two maxima of a chain into one instruction with three inputs.
DEVICE float2 maximum2(float2 a, float2 b) { return {maximum(a.x, b.x), maximum(a.y, b.y)}; }
//: minimum2
DEVICE float2 minimum2(float2 a, float2 b) { return {minimum(a.x, b.x), minimum(a.y, b.y)}; }
//: fast_exp2_of_both
DEVICE float2 fast_exp2_of_both(float2 x) { return {fast_exp2(x.x), fast_exp2(x.y)}; }
//: polynomial_exp2
// For x < 128. Adding the constant rounds x to an integer, and leaves the bits of its power of two at the low end.
// Those are 0 at the clamp, so a masked score gets a weight of exactly 0. A NaN stays in the polynomial.
template <int Degree> DEVICE float2 polynomial_exp2(float2 x) {
  constexpr bool is_short = Degree == 4;
  const float2 constant = floats(12582912.0f + 127.0f), clamped = maximum2(x, floats(-127.0f));
  const float2 rounded = add2(clamped, constant), f = sub2(clamped, sub2(rounded, constant));
  float2 sum = is_short ? floats(0.009582853f) : fma2(floats(0.0013264727f), f, floats(0.009671513f));
  sum = fma2(sum, f, floats(is_short ? 0.055906426f : 0.055507336f));
  sum = fma2(sum, f, floats(is_short ? 0.24024099f : 0.24022242f));
  sum = fma2(fma2(sum, f, floats(is_short ? 0.6931242f : 0.693147f)), f, floats(1.0f));
  return mul2(sum, {__uint_as_float(__float_as_uint(rounded.x) << 23), __uint_as_float(__float_as_uint(rounded.y) << 23)});
}
//: mixed_exp2
// The polynomial takes Share of every eight pairs, evenly spread so that both kinds of unit stay busy.
template <int Share, int Degree> DEVICE float2 mixed_exp2(float2 x, int pair) {
  return pair * Share % 8 < Share ? polynomial_exp2<Degree>(x) : fast_exp2_of_both(x);
}
//: fast_log2
// The instruction's error is absolute, so near 1, where the result is small, a series takes its place.
DEVICE float fast_log2(float x) {
  const float d = __fsub_rn(x, 1.0f);
  const float tail = __fmaf_rn(d, __fmaf_rn(d, 0.288539008f, -0.360673760f), 0.480898347f);
  return fabsf(d) < 0.0625f ? __fmul_rn(d, __fmaf_rn(d, __fmaf_rn(d, tail, -0.721347520f), 1.44269504f)) : __log2f(x);
}
//: fast_log
DEVICE float fast_log(float x) { return __fmul_rn(fast_log2(x), 0.693147181f); }
//: is_large_anchor
// Below this running maximum, one FMA gives an exponential to within 1e-5, far less than its rounding to 16 bits.
DEVICE bool is_large_anchor(float anchor) { return fabsf(anchor) >= 64.0f; }
//: AnchorShift
// Subtracts a large anchor from a row's scaled scores, and leaves any other row as it is. With no test for each score,
// attention compiles much sooner.
struct AnchorShift {
  float factor, anchor, inverse;

  DEVICE void set(float top, float times, float by) {
    const bool is_large = is_large_anchor(top);
    factor = is_large ? times : 1.0f, anchor = is_large ? top : 0.0f, inverse = is_large ? by : 1.0f;
  }
  DEVICE float of(float x) const { return __fmul_rn(__fsub_rn(__fmul_rn(x, factor), anchor), inverse); }
};
//: reciprocal
DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
//: call_divide
template <class T> __device__ __noinline__ T call_divide(T a, T b) { return a / b; }
//: Divisor
// Division through a reciprocal, which rounds correctly while no step overflows or loses bits to underflow.
struct Divisor {
  float value, inverse, largest;
  unsigned smallest;  // twice the bits of a dividend's magnitude

  DEVICE void set(float divisor) { value = divisor, inverse = __frcp_rn(divisor), largest = 0.0f, smallest = ~0u; }
  // Over a positive divisor, a zero keeps its sign through the correction, so it wraps round and does not count.
  DEVICE void include(float x) {
    largest = fmaxf(largest, fabsf(x));
    smallest = least(smallest, 2 * __float_as_uint(x) - (value > 0.0f));
  }
  DEVICE bool is_in_range() const {
    const float size = fabsf(value), lowest = fmaxf(__fmul_rn(size, 0x1p-124f), 0x1p-100f);
    const float highest = __fmul_rn(fminf(size, 1.0f), 0x1p126f);
    return (size >= 0x1p-126f) & (size <= 0x1p126f) & (largest <= highest) & (smallest >= 2 * __float_as_uint(lowest));
  }
  DEVICE float by_reciprocal(float x) const {
    const float estimate = __fmul_rn(x, inverse);
    return __fmaf_rn(-__fmaf_rn(value, estimate, -x), inverse, estimate);
  }
  DEVICE float by_division(float x) const { return call_divide(x, value); }
};
//: fast_erf
// Abramowitz and Stegun's 7.1.26, good to 1.5e-7; near 0, the series. It is half as long as `erff`.
DEVICE float fast_erf(float x) {
  const float t = reciprocal(__fmaf_rn(0.3275911f, fabsf(x), 1.0f)), square = __fmul_rn(x, x);
  float tail = __fmaf_rn(t, __fmaf_rn(t, 1.061405429f, -1.453152027f), 1.421413741f);
  tail = __fmul_rn(t, __fmaf_rn(t, __fmaf_rn(t, tail, -0.284496736f), 0.254829592f));
  const float series = __fmul_rn(x, __fmaf_rn(square, -0.376126389f, 1.12837917f));
  return square < 0.004f ? series : copysignf(__fmaf_rn(-tail, fast_exp(-square), 1.0f), x);
}
//: shuffle
template <class T> DEVICE T shuffle(T x, int lanes) { return T(__shfl_xor_sync(~0u, x, lanes)); }
//: Word
// The type of one vector access of this many bytes.
template <int Bytes> struct Word;
template <> struct Word<1> { unsigned char bits; };
template <> struct Word<2> { unsigned short bits; };
template <> struct Word<4> { unsigned bits; };
template <> struct Word<8> { uint64 bits; };
template <> struct Word<16> { uint4 bits; };
//: shuffle_from
template <class T> DEVICE T shuffle_from(T x, int lane) {
  using Bits = decltype(Word<sizeof(T)>::bits);
  return bit_cast<T>(Bits(__shfl_sync(~0u, bit_cast<Bits>(x), lane)));
}
//: read
template <int N, class T> DEVICE void read(T* to, const void* from) {
  const auto bits = static_cast<const Word<N * sizeof(T)>*>(from)->bits;
  memcpy(static_cast<void*>(to), &bits, sizeof bits);
}
//: write
template <int N, class T> DEVICE void write(void* to, const T* from) {
  Word<N * sizeof(T)> word;
  memcpy(&word, from, sizeof word);
  static_cast<Word<N * sizeof(T)>*>(to)->bits = word.bits;
}
//: post_increment
template <class T> DEVICE T* post_increment(T*& pointer, int64 elements) {
  T* const before = pointer;
  pointer += elements;
  return before;
}
//: to_words
// The empty `asm` hides what a word holds, or the compiler would unpack it as soon as it is loaded.
template <int N, class T> DEVICE void to_words(unsigned (&words)[N], const T* from) {
  UNROLLED for (int j = 0; j < N; ++j) {
    unsigned word;
    memcpy(&word, from + j * 4 / sizeof(T), 4);
    asm("" : "+r"(word));
    words[j] = word;
  }
}
//: from_words
template <int N, class T> DEVICE void from_words(T* to, const unsigned (&words)[N]) {
  UNROLLED for (int j = 0; j < N; ++j) {
    unsigned word = words[j];
    asm("" : "+r"(word));
    memcpy(static_cast<void*>(to + j * 4 / sizeof(T)), &word, 4);
  }
}
//: read_strided
// A vector access whose elements lie in registers that are Stride apart.
template <int N, int Stride, class T> DEVICE void read_strided(T* to, const void* from) {
  T together[N];
  read<N>(together, from);
  UNROLLED for (int j = 0; j < N; ++j) to[j * Stride] = together[j];
}
//: write_strided
template <int N, int Stride, class T> DEVICE void write_strided(void* to, const T* from) {
  T together[N];
  UNROLLED for (int j = 0; j < N; ++j) together[j] = from[j * Stride];
  write<N>(to, together);
}
//: transpose_bytes
// `ldmatrix.trans` gives a thread 2 x 2 bytes of each matrix. This makes each two such words into two columns of four.
DEVICE void transpose_bytes(unsigned* r, bool swaps_words, bool swaps_columns) {
  const unsigned first = 0x6420 ^ swaps_words * 0x4444 ^ swaps_columns * 0x1111;
  UNROLLED for (int j = 0; j < 4; j += 2) {
    const unsigned a = r[j], b = r[j + 1];
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(r[j]) : "r"(a), "r"(b), "r"(first));
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(r[j + 1]) : "r"(a), "r"(b), "r"(first ^ 0x1111));
  }
}
//: atomic_update
// An atomic that has no instruction: a compare-and-swap loop on the word that holds the element.
template <class T, class Change> DEVICE T atomic_update(T* at, T x, Change change) {
  using Bits = decltype(Word<sizeof(T) < 2 ? 4 : sizeof(T)>::bits);
  Bits* const word = reinterpret_cast<Bits*>(uint64(at) & -sizeof(Bits));
  const int shift = 8 * (uint64(at) % sizeof(Bits));
  for (Bits seen = 0, expected;;) {
    using Own = decltype(Word<sizeof(T)>::bits);
    const Own before = Own(seen >> shift), after = bit_cast<Own>(change(bit_cast<T>(before), x));
    expected = seen;
    seen = atomicCAS(word, expected, Bits(expected ^ Bits(before ^ after) << shift));
    if (seen == expected) return bit_cast<T>(before);
  }
}
//: call_atomic_update
// Inlined for each of a thread's elements, that loop takes minutes to compile.
template <class T, class Change> __device__ __noinline__ T call_atomic_update(T* at, T x, Change change) {
  return atomic_update(at, x, change);
}
//: atomic_add
template <class T> DEVICE T atomic_add(T* at, T x) { return atomicAdd(at, x); }
DEVICE int64 atomic_add(int64* at, int64 x) { return atomicAdd(reinterpret_cast<uint64*>(at), x); }
//: atomic_maximum
template <class T> DEVICE T atomic_maximum(T* at, T x) { return atomicMax(at, x); }
//: atomic_minimum
template <class T> DEVICE T atomic_minimum(T* at, T x) { return atomicMin(at, x); }
//: atomic_exchange
template <class T> DEVICE T atomic_exchange(T* at, T x) {
  using Bits = decltype(Word<sizeof(T)>::bits);
  return bit_cast<T>(atomicExch(reinterpret_cast<Bits*>(at), bit_cast<Bits>(x)));
}
//: atomic_compare_and_swap
template <class T> DEVICE T atomic_compare_and_swap(T* at, T x, T expected) {
  using Bits = decltype(Word<sizeof(T)>::bits);
  return bit_cast<T>(atomicCAS(reinterpret_cast<Bits*>(at), bit_cast<Bits>(expected), bit_cast<Bits>(x)));
}
//: counter_fetch_add
DEVICE unsigned counter_fetch_add(unsigned* counter) {
  unsigned before;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;" : "=r"(before) : "l"(__cvta_generic_to_global(counter)) : "memory");
  return before;
}
//: counter_signal
DEVICE void counter_signal(unsigned* counter, unsigned value) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(__cvta_generic_to_global(counter)), "r"(value) : "memory");
}
//: counter_await
DEVICE unsigned counter_await(const unsigned* counter) {
  for (unsigned value;;) {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(__cvta_generic_to_global(counter)) : "memory");
    if (value) return value;
  }
}
//: counter_await_count
// The loop is one statement, so that ptxas keeps MMAs in flight across it.
DEVICE void counter_await_count(const unsigned* counter, unsigned count) {
  asm volatile(
      "{\n.reg .pred early;\n.reg .u32 seen;\n"
      "RETRY:\nld.acquire.gpu.global.u32 seen, [%0];\nsetp.lt.u32 early, seen, %1;\n"
      "@early bra RETRY;\n}" ::"l"(__cvta_generic_to_global(counter)), "r"(count) : "memory");
}
//: counter_relay
// Waits for `count`. Meanwhile `own`, which only this thread writes, follows `counter` up to `limit`.
DEVICE void counter_relay(const unsigned* counter, unsigned count, unsigned* own, unsigned limit) {
  unsigned sent, seen;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(sent) : "l"(__cvta_generic_to_global(own)) : "memory");
  do {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(__cvta_generic_to_global(counter)) : "memory");
    const unsigned passed = count && seen < limit ? seen : limit;
    if (passed > sent) counter_signal(own, sent = passed);
  } while (seen < count);
}
//: publish_word
// A word and its flag are one 64-bit access, so a reader that sees the flag needs no fence to see the word.
DEVICE void publish_word(unsigned* words, int64 at, unsigned word) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(__cvta_generic_to_global(words + at)), "l"(1ull << 32 | word));
}
//: poll_word
DEVICE uint64 poll_word(const unsigned* words, int64 at) {
  uint64 pair = 1ull << 32;
  if (at >= 0) asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(pair) : "l"(__cvta_generic_to_global(words + at)));
  return pair;
}
//: load
// N consecutive elements, of which only the first `inside` are within bounds; the rest read as 0.
template <int N, class T> DEVICE void load(T* to, const T* from, int inside) {
  if (inside >= N) return read<N>(to, from);
  UNROLLED for (int j = 0; j < N; ++j) to[j] = j < inside ? from[j] : T{};
}
//: store
template <int N, class T> DEVICE void store(T* to, const T* from, int inside) {
  if (inside >= N) return write<N>(to, from);
  UNROLLED for (int j = 0; j < N - 1; ++j) if (j < inside) to[j] = from[j];
}
//: shared
extern __shared__ __align__(1024) unsigned char shared[];
//: address
DEVICE unsigned address(int offset) { return unsigned(__cvta_generic_to_shared(shared)) + offset; }
//: swizzled
// The XOR swizzle of TMA and wgmma, which permutes the 16-byte chunks of each W-byte row by the row's number.
template <int W> DEVICE int swizzled(int offset) { return offset ^ (offset >> 7 & (W / 16 - 1)) << 4; }
// The same for a sum of two offsets. The swizzle is linear, so the register's offset folds to constants.
template <int W> DEVICE int swizzled(int thread_offset, int register_offset) {
  const int low = register_offset % (8 * W);
  return (swizzled<W>(thread_offset) ^ swizzled<W>(low)) + (register_offset - low);
}
//: xor_swizzled
// A swizzle fitted to one tile. For each pair of parameters, the bits of a mask are flipped by those a shift above them.
template <int Shift = 0, int Mask = 0, int... Rest> DEVICE int flipped_bits(int offset) {
  if constexpr (sizeof...(Rest) > 0) return (offset >> Shift & Mask) ^ flipped_bits<Rest...>(offset);
  else return offset >> Shift & Mask;
}
template <int... Fields> DEVICE int xor_swizzled(int thread_offset, int register_offset = 0) {
  const int low = register_offset % 128 ^ flipped_bits<Fields...>(register_offset);
  return (thread_offset ^ flipped_bits<Fields...>(thread_offset) ^ low) + register_offset / 128 * 128;
}
//: named_barrier_sync
template <int Id, int Threads> DEVICE void named_barrier_sync() { asm volatile("bar.sync %0, %1;" ::"n"(Id), "n"(Threads) : "memory"); }
//: elect_one
// ptxas knows that this picks one lane, so it issues TMA from uniform registers without a loop over the lanes.
DEVICE bool elect_one() {
  unsigned is_chosen;
  asm volatile("{\n.reg .pred chosen;\nelect.sync _|chosen, 0xFFFFFFFF;\nselp.u32 %0, 1, 0, chosen;\n}" : "=r"(is_chosen));
  return is_chosen;
}
//: fence_async_proxy
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
//: fence_async_global
DEVICE void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }
//: launch_dependents
DEVICE void launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }
//: wait_for_earlier_launches
DEVICE void wait_for_earlier_launches() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
//: setmaxnreg_dec
template <int N> DEVICE void setmaxnreg_dec() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N)); }
//: setmaxnreg_inc
template <int N> DEVICE void setmaxnreg_inc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N)); }
//: mbarrier_init
DEVICE void mbarrier_init(unsigned barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
//: mbarrier_arrive
DEVICE void mbarrier_arrive(unsigned barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
//: mbarrier_arrive_expect_tx
DEVICE void mbarrier_arrive_expect_tx(unsigned barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
//: mbarrier_wait
template <int Offset = 0> DEVICE void mbarrier_wait(unsigned barrier, int parity) {
  asm volatile(
      "{\n.reg .pred done;\n"
      "RETRY:\nmbarrier.try_wait.parity.shared::cta.b64 done, [%0 + %2], %1;\n"
      "@!done bra RETRY;\n}" ::"r"(barrier), "r"(parity), "n"(Offset) : "memory");
}
//: fence_mbarrier_init
DEVICE void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
//: cluster_sync
DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }
//: map_to_peer
DEVICE unsigned map_to_peer(unsigned address, int peer) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(peer));
  return address;
}
//: read_peer
// Reads the element of a peer's shared memory that lies where `own` does in this block's.
template <class T> DEVICE void read_peer(T& to, const void* own, int peer) {
  const unsigned at = map_to_peer(unsigned(__cvta_generic_to_shared(own)), peer);
  unsigned narrow = 0;
  uint64 wide = 0;
  if (sizeof(T) == 1) asm volatile("ld.shared::cluster.u8 %0, [%1];" : "=r"(narrow) : "r"(at) : "memory");
  if (sizeof(T) == 2) asm volatile("ld.shared::cluster.u16 %0, [%1];" : "=r"(narrow) : "r"(at) : "memory");
  if (sizeof(T) == 4) asm volatile("ld.shared::cluster.u32 %0, [%1];" : "=r"(narrow) : "r"(at) : "memory");
  if (sizeof(T) == 8) asm volatile("ld.shared::cluster.u64 %0, [%1];" : "=l"(wide) : "r"(at) : "memory");
  wide |= narrow;
  memcpy(static_cast<void*>(&to), &wide, sizeof to);
}
//: mbarrier_arrive_remote
DEVICE void mbarrier_arrive_remote(unsigned barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}
//: mbarrier_arrive_at_even_block
DEVICE void mbarrier_arrive_at_even_block(unsigned barrier) {
  asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(map_to_peer(barrier, 0)) : "memory");
}
//: PipelineState
// A position in a ring buffer, and the phase parity to wait for there. Slots count down, 8 bytes apart like their
// mbarriers, to a multiple of 1,024 that may be an address. It starts just before the first slot.
template <int Depth> struct PipelineState {
  unsigned slot = 0, phase = 1;

  static DEVICE unsigned offset(unsigned slot, int slot_bytes) { return slot % 1024 * (slot_bytes / 8); }
  DEVICE void advance() {  // As selects, this would take two more instructions.
    if (Depth == 1) phase ^= 1;
    else asm("{\n.reg .pred wraps;\n.reg .b32 low;\nand.b32 low, %0, 1023;\nsetp.eq.u32 wraps, low, 0;\n"
             "@wraps add.u32 %0, %0, %2;\nsub.u32 %0, %0, 8;\n@wraps xor.b32 %1, %1, 1;\n}" : "+r"(slot), "+r"(phase) : "n"(8 * Depth));
  }
};
//: shared_start
// ptxas would work this address out again in every iteration, but it cannot see through a shuffle.
DEVICE unsigned shared_start() { return __shfl_sync(~0u, address(0), 0); }
//: RingBuffer
// A pipeline of Depth slots in shared memory, each with a "full" and an "empty" mbarrier. Each thread tracks its position.
// With multicast, the producers of Peers blocks write each slot, so it is empty only once all their consumers release it.
template <int Offset, int SlotBytes, int Depth, int Full, int Peers> struct RingBuffer {
  static constexpr int Empty = Full + 8 * Depth;
  PipelineState<Depth> newest;
  unsigned previous = 0;  // the slot before that
  // Lane i of each warp signals peer i.
  const unsigned to_peer = Peers > 1 ? map_to_peer(newest.slot, threadIdx.x % Peers) - newest.slot : 0;

  explicit DEVICE RingBuffer(unsigned start) : newest{start} {}
  static DEVICE void init(int senders, int warps, int first = 0) {
    UNROLLED for (int at = first; at < first + 8 * Depth; at += 8) mbarrier_init(address(Full + at), senders), mbarrier_init(address(Empty + at), warps * Peers);
  }
  static DEVICE int tile(unsigned slot) { return Offset + PipelineState<Depth>::offset(slot, SlotBytes); }
  DEVICE unsigned full_barrier() const { return newest.slot + Full; }
  // Producer: wait for the next slot to be empty. A new mbarrier counts as having completed phase 1.
  DEVICE void acquire() {
    newest.advance();
    mbarrier_wait<Empty>(newest.slot, newest.phase ^ 1);
  }
  // Consumers: wait for the next slot to be full. A ring that keeps step with another takes that one's position.
  DEVICE void receive(PipelineState<Depth> next) {
    previous = newest.slot, newest = next;
    mbarrier_wait<Full>(newest.slot, newest.phase);
  }
  DEVICE void receive() {
    PipelineState<Depth> next = newest;
    next.advance();
    receive(next);
  }
  // Were the position itself used in the branch, ptxas would move it out of the uniform registers.
  DEVICE void release(unsigned slot) const {
    const unsigned empty = opaque(slot + to_peer + Empty);
    if (threadIdx.x % 32 < Peers) Peers > 1 ? mbarrier_arrive_remote(empty) : mbarrier_arrive(empty);
  }
};
//: take_ticket
// The next number from a queue's counter, for all of a block. The first barrier keeps the last one until all have read it.
DEVICE unsigned take_ticket(unsigned* counter, int offset) {
  volatile unsigned& ticket = *reinterpret_cast<unsigned*>(shared + offset);
  __syncthreads();
  if (threadIdx.x == 0) ticket = atomicAdd(counter, 1u);
  __syncthreads();
  return __shfl_sync(~0u, ticket, 0);  // The shuffle tells ptxas that it is warp-uniform.
}
//: TicketRing
// The same for warp roles. One thread of a cluster's first block takes each number, and sends it to all the cluster's warps.
template <int Offset, int Depth, int Peers> struct TicketRing {
  static constexpr int Empty = 8 * Depth, Ticket = 16 * Depth;  // from a slot's "full" mbarrier
  PipelineState<Depth> last;

  static DEVICE void arrive(unsigned barrier, int peer) {
    if constexpr (Peers == 1) mbarrier_arrive(barrier);
    else asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(map_to_peer(barrier, peer)) : "memory");
  }
  static DEVICE void wait(unsigned barrier, int parity) {
    if constexpr (Peers == 1) mbarrier_wait(barrier, parity);
    else asm volatile(
        "{\n.reg .pred done;\n"
        "RETRY:\nmbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra RETRY;\n}" ::"r"(barrier), "r"(parity) : "memory");
  }
  DEVICE void init(int warps) const {
    UNROLLED for (int at = Offset; at < Offset + Empty; at += 8) mbarrier_init(address(at), 1), mbarrier_init(address(at + Empty), warps * Peers);
  }
  DEVICE void send(unsigned* counter, bool leads) const {
    if (!leads || blockIdx.x % Peers) return;
    PipelineState<Depth> next = last;
    next.advance();
    const unsigned full = address(Offset + next.slot);
    wait(full + Empty, next.phase ^ 1);
    const unsigned ticket = atomicAdd(counter, 1u);
    UNROLLED for (int peer = 0; peer < Peers; ++peer) {
      if constexpr (Peers == 1) asm volatile("st.shared.u32 [%0], %1;" ::"r"(full + Ticket), "r"(ticket) : "memory");
      else asm volatile("st.shared::cluster.u32 [%0], %1;" ::"r"(map_to_peer(full + Ticket, peer)), "r"(ticket) : "memory");
      arrive(full, peer);
    }
  }
  template <bool IsWholeWarp> DEVICE unsigned receive() {
    last.advance();
    const unsigned full = address(Offset + last.slot);
    unsigned ticket = 0;
    wait(full, last.phase);
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(ticket) : "r"(full + Ticket) : "memory");
    if constexpr (IsWholeWarp) __syncwarp();
    if (!IsWholeWarp || threadIdx.x % 32 == 0) arrive(full + Empty, 0);
    return IsWholeWarp ? __shfl_sync(~0u, ticket, 0) : ticket;
  }
};
//: PingPong
// Ping-pong scheduling: the turn to issue MMAs goes round the warpgroups. Each waits for it at its own named barrier.
template <int Warpgroups, int FirstBarrier> struct PingPong {
  // The shuffles keep these in ordinary registers, which is where the instructions take them from.
  const int barrier, next_barrier;

  DEVICE PingPong(int warpgroup, int tid)
      : barrier(__shfl_xor_sync(~0u, FirstBarrier + tid / 128, 1)),
        next_barrier(__shfl_xor_sync(~0u, FirstBarrier + (tid / 128 + 1) % Warpgroups, 1)) {
    if (warpgroup == Warpgroups - 1) arrive();
  }
  DEVICE void wait() const { asm volatile("bar.sync %0, 256;" ::"r"(barrier) : "memory"); }
  DEVICE void arrive() const { asm volatile("bar.arrive %0, 256;" ::"r"(next_barrier) : "memory"); }
};
//: tma_store_wait_read
// Waits until at most Pending of this warp's TMA stores are still reading shared memory, or none if `all`.
template <int Pending> DEVICE void tma_store_wait_read(bool all) {
  if (all) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  else asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
  __syncwarp();
}
//: tma_store_wait_source
DEVICE void tma_store_wait_source() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
//: tma_store_wait_all
DEVICE void tma_store_wait_all() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }
//: stmatrix
DEVICE void stmatrix(void* row, unsigned a, unsigned b, unsigned c, unsigned d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(unsigned(__cvta_generic_to_shared(row))), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}
//: CpAsyncRing
// A ring buffer that the consumers fill themselves by cp.async. Block-wide barriers take the place of mbarriers.
template <int Offset, int SlotBytes, int Depth> struct CpAsyncRing {
  PipelineState<Depth> filling, newest;

  static DEVICE int tile(unsigned slot) { return Offset + PipelineState<Depth>::offset(slot, SlotBytes); }
  DEVICE int acquire() {
    filling.advance();
    return tile(filling.slot);
  }
  DEVICE void receive() { newest.advance(); }
};
//: cp_async
// Starts copying 16 bytes, of which only the first `inside` elements are read; the rest become 0.
template <class T> DEVICE void cp_async(int offset, const T* from, int inside) {
  const int bytes = least(greatest(inside, 0), int(16 / sizeof(T))) * sizeof(T);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address(offset)), "l"(from), "r"(bytes) : "memory");
}
//: cp_async_whole
// ptxas turns this choice of sizes into the instruction's predicate.
DEVICE void cp_async_whole(int offset, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address(offset)), "l"(from), "r"(exists ? 16 : 0) : "memory");
}
//: cp_async_mbarrier_arrive
DEVICE void cp_async_mbarrier_arrive(unsigned barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}
//: cp_async_commit
DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
//: cp_async_wait
template <int Pending> DEVICE void cp_async_wait() { asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory"); }
//: TensorMap
struct alignas(64) TensorMap { unsigned char opaque[128]; };
//: TMA_SPACE
// On sm_120, a copy to the cluster's space becomes a call, and ptxas then ignores setmaxnreg.
#if __CUDA_ARCH__ >= 1000
#define TMA_SPACE "shared::cta"
#else
#define TMA_SPACE "shared::cluster"
#endif
//: descriptor
// A wgmma matrix descriptor, for swizzled panels W bytes wide and PanelBytes apart. Adding 1 advances it by 16 bytes.
// The tile may have `moved` along a ring buffer. With that given apart, the rest is worked out before the loop.
template <int W, int PanelBytes> DEVICE uint64 descriptor(int offset, unsigned moved = 0) {
  constexpr uint64 mode = W == 128 ? 1 : W == 64 ? 2 : 3;
  const unsigned low = (address(0) & 0x3FFFF) / 16 + (PanelBytes / 16 << 16) + unsigned(offset) / 16;
  return mode << 62 | uint64(8 * W / 16) << 32 | (low + moved / 16);
}
//: pack
template <class T, class... Each> DEVICE unsigned pack(Each... each) {
  const T all[] = {T(each)...};
  unsigned bits;
  memcpy(&bits, all, 4);
  return bits;
}
//: set_pair
template <class T> DEVICE void set_pair(T* to, unsigned bits) { memcpy(to, &bits, 4); }
//: multiply_pairs
template <bool IsHalf> DEVICE unsigned multiply_pairs(unsigned a, unsigned b) {
  if constexpr (IsHalf) asm("mul.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
#if __CUDA_ARCH__ >= 900
  else asm("mul.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
#else
  else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));
#endif
  return a;
}
//: pack_e4m3
DEVICE unsigned pack_e4m3(float a, float b, float c, float d) { return e4m3::pair(a, b) | e4m3::pair(c, d) << 16; }
//: pack_e5m2
DEVICE unsigned pack_e5m2(float a, float b, float c, float d) { return e5m2::pair(a, b) | e5m2::pair(c, d) << 16; }
//: pack_half
DEVICE unsigned pack_half(float low, float high) {
  unsigned bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}
//: pack_bfloat16
DEVICE unsigned pack_bfloat16(float low, float high) {
  unsigned bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}
//: fence_operands
// Stops the compiler from moving work on these registers across a fence or a wait.
template <int N> DEVICE void fence_operands(float (&x)[N]) { UNROLLED for (int i = 0; i < N; ++i) asm volatile("" : "+f"(x[i])::"memory"); }
template <int N, class T> DEVICE void fence_operands(T (&x)[N]) { UNROLLED for (int i = 0; i < N; ++i) asm volatile("" : "+r"(x[i])::"memory"); }
//: wgmma_fence
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
//: wgmma_commit
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
//: wgmma_wait
template <int Pending> DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory"); }
//: ldmatrix
DEVICE void ldmatrix(unsigned* r, const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(unsigned(__cvta_generic_to_shared(row))) : "memory");
}
//: ldmatrix_trans
DEVICE void ldmatrix_trans(unsigned* r, const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(unsigned(__cvta_generic_to_shared(row))) : "memory");
}
//: used_positions
// The bits of a register of metadata that lie within this many rows and elements. Its ROWS rows are 8 apart.
template <int ROWS> DEVICE unsigned used_positions(int rows, int length) {
  const unsigned row = __funnelshift_lc(~0u, 0, least(greatest(length + 3, 0), 32 / ROWS) & ~3);
  return row * (rows <= 0 ? 0 : ROWS == 1 || rows <= 8 ? 1 : 0x10001);
}
//: legal_positions
// Padding becomes positions 0 and 1. So does everything, if some pair does not ascend.
DEVICE unsigned legal_positions(unsigned word, unsigned used, bool& ascends) {
  word = (word & used) | (0x44444444 & ~used);
  ascends &= !(((word & 0x33333333) + 0x44444444 - (word >> 2 & 0x33333333)) & 0x44444444);
  return ascends ? word : 0x44444444;
}
//: e2m1_to_e4m3
// Four fields at once: each selects its magnitude, and then its sign, from the bytes of a table.
DEVICE unsigned e2m1_to_e4m3(unsigned fields) {
  return __byte_perm(0x3c383000, 0x4c484440, fields & 0x7777) | __byte_perm(0x8000, 0, fields >> 3 & 0x1111);
}
