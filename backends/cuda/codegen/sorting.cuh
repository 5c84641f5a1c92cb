// The steps of sorting networks, in sections like those of `prelude.cuh`.
//: order_registers
// One step of a sorting network, on the words that are `Apart`. Those with the bit `Turning` go the other way.
template <int Apart, int Turning, int N, class T> DEVICE void order_registers(T (&words)[N], bool descends) {
  UNROLLED for (int i = 0; i < N; ++i) {
    if (i / Apart % 2) continue;
    const T first = words[i], second = words[(i + Apart) % N];
    const bool swaps = (second < first) != (Turning ? i / (Turning + !Turning) % 2 : descends);
    words[i] = swaps ? second : first;
    words[(i + Apart) % N] = swaps ? first : second;
  }
}
//: order_lanes
// Such steps between lanes, for each power of two from `farthest` down to `nearest`.
template <int Turning, int N, class T> DEVICE void order_lanes(T (&words)[N], int farthest, int nearest, bool descends) {
  ROLLED for (int lanes = farthest; lanes >= nearest; lanes /= 2) {
    UNROLLED for (int i = 0; i < N; ++i) {
      const bool keeps_greater = bool(threadIdx.x & lanes) != (Turning ? i / (Turning + !Turning) % 2 : descends);
      const T other = shuffle(words[i], lanes);
      words[i] = (other < words[i]) != keeps_greater ? other : words[i];
    }
  }
}
