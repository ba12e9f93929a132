{% include "lib/mma.cuh" %}
// selective_scan goes through the sequence in chunks of 8 tokens. With p[t] the decay from the chunk's start through
// token t, and w[t][s] = step[s] u[s] times the decay from s to t:
//
//   y[t] = p[t] (C[t] . h) + sum over s <= t of (C[t] . B[s]) w[t][s] + D u[t]
//   h    = p[7] h + sum over s of w[7][s] B[s]
//
// No decay is ever divided by. The sums over the state are matrix products, which go to the tensor cores; each f32
// operand is split into two tf32 halves, so they keep f32's accuracy.
constexpr int CHUNK = 8;

// The state is cut into SLICES slices of 8 values. This is what lane (g, t) of a warp needs of one slice and one chunk:
// b = B[2t][g], B[2t + 1][g] and c = C[g][2t], C[g][2t + 1], indexed by token and then by state value.
struct alignas(16) Fragment { float2 b, c; };

struct Halves {
  uint32_t high, low;
  __forceinline__ Halves(float x)
      : high(__float_as_uint(x) & 0xffffe000u), low(__float_as_uint(x - __uint_as_float(high))) {}
};

// large + small += a b, where a's columns and b's rows come in the order 0, 2, 4, 6, 1, 3, 5, 7. `a` is laid out as the
// result is: rows g and g + 8, columns 2t and 2t + 1. `b` comes from B or C, and is exact in tf32 unless those are f32.
__forceinline__ void split_product(float (&large)[4], float (&small)[4], const float (&a)[4], float2 b) {
  const Halves a0(a[0]), a1(a[2]), a2(a[1]), a3(a[3]), b0(b.x), b1(b.y);
  const uint32_t high[4] = {a0.high, a1.high, a2.high, a3.high}, low[4] = {a0.low, a1.low, a2.low, a3.low};
  // The tensor cores ignore the last 13 bits, so a number can stand for its own high half.
  const uint32_t whole0 = __float_as_uint(b.x), whole1 = __float_as_uint(b.y);
  mma_m16n8k8_tf32(small, low, whole0, whole1);
  if constexpr (is_same<T, float>) mma_m16n8k8_tf32(small, high, b0.low, b1.low);
  mma_m16n8k8_tf32(large, high, whole0, whole1);
}
