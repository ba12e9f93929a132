{% include "lib/mma.cuh" %}
// selective_scan goes through the sequence in chunks of 8 tokens. With p[t] the decay from the chunk's start through
// token t, and w[t][s] = step[s] u[s] times the decay from s to t:
//
//   y[t] = p[t] (C[t] . h) + sum over s <= t of (C[t] . B[s]) w[t][s] + D u[t]
//   h    = p[7] h + sum over s of w[7][s] B[s]
//
// No decay is ever divided by. The sums over the state are matmuls, which go to the tensor cores; each f32
// operand is split into two tf32 halves, so they keep f32's accuracy.
constexpr int CHUNK = 8;

// The state is cut into SLICES slices of 8 values. This is what lane (g, t) of a warp needs of one slice and one chunk:
// b = B[2t][g], B[2t + 1][g] and c = C[g][2t], C[g][2t + 1], indexed by token and then by state value.
struct alignas(16) Fragment { float2 b, c; };

// The tensor cores ignore a number's last 13 bits, so it stands for its own high half. This is the rest.
__forceinline__ float low_half(float x) { return x - __uint_as_float(__float_as_uint(x) & 0xffffe000u); }

// A left operand, from values that are laid out as a result is: rows g and g + 8, columns 2t and 2t + 1.
struct Halves {
  uint32_t high[4], low[4];

  // One that is `reused` gets high halves of its own, or the assembler gathers them again for every matmul.
  __forceinline__ Halves(const float (&a)[4], bool reused = false) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float x = a[i % 2 * 2 + i / 2];
      low[i] = __float_as_uint(low_half(x)), high[i] = __float_as_uint(reused ? x - low_half(x) : x);
    }
  }
};

// large + small += a b, where a's columns and b's rows come in the order 0, 2, 4, 6, 1, 3, 5, 7. `b` comes from B or C,
// and has no low half unless those are f32.
__forceinline__ void split_product(float (&large)[4], float (&small)[4], const Halves& a, float2 b) {
  mma_m16n8k8_tf32(small, a.low, __float_as_uint(b.x), __float_as_uint(b.y));
  if constexpr (is_same<T, float>)
    mma_m16n8k8_tf32(small, a.high, __float_as_uint(low_half(b.x)), __float_as_uint(low_half(b.y)));
  mma_m16n8k8_tf32(large, a.high, __float_as_uint(b.x), __float_as_uint(b.y));
}
