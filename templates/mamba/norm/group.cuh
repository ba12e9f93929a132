{% include "lib/reduce.cuh" %}
{% include "lib/vector.cuh" %}
{% include "mamba/silu.cuh" %}
// THREADS threads hold one group in registers, each PIECES vectors of ITEMS elements. They are a whole block, or if they
// are at most a warp, one of a block's several sets.
constexpr int ITEMS = {{ THREAD_ITEMS }}, PIECES = {{ THREAD_PIECES }}, THREADS = {{ GROUP_THREADS }};

__forceinline__ int piece_offset(int piece) { return (piece * THREADS + threadIdx.x % THREADS) * ITEMS; }
__forceinline__ bool has_piece(int piece) { return (piece + 1) * THREADS * ITEMS <= GROUP_SIZE || piece_offset(piece) < GROUP_SIZE; }

// This thread's part of a group. Elements beyond the group, and all of an absent one, are zero.
template <class Element> struct Part {
  Vector<Element, ITEMS> pieces[PIECES];
  __forceinline__ Part(const Element* group, bool is_present) {
#pragma unroll
    for (int p = 0; p < PIECES; ++p)
      pieces[p] = is_present && has_piece(p) ? Vector<Element, ITEMS>::load(group + piece_offset(p)) : Vector<Element, ITEMS>::zeros();
  }
  __forceinline__ float operator()(int piece, int i) const { return pieces[piece][i]; }

  // Changes nothing, if `zero` is 0. But the compiler cannot know that, so it keeps nothing that it has derived from them.
  __forceinline__ void forget_derived(uint32_t zero) {
#pragma unroll
    for (int p = 0; p < PIECES; ++p)
#pragma unroll
      for (uint32_t& word : pieces[p].words) word ^= zero;
  }
};

template <class Element> __forceinline__ void store_piece(Element* group, int piece, const float (&values)[ITEMS]) {
  if (has_piece(piece)) Vector<Element, ITEMS>::round(values).store(group + piece_offset(piece));
}

// Turns each thread's sums into means over the group. Successive calls alternate `turn`, so that one barrier is enough.
template <int COUNT> __forceinline__ void group_means(float (&sums)[COUNT], int turn) {
#pragma unroll
  for (int n = 0; n < COUNT; ++n) sums[n] = warp_sum<(THREADS < 32 ? THREADS : 32)>(sums[n]);
  if constexpr (THREADS > 32) {
    __shared__ float warp_sums[2][COUNT][(THREADS + 31) / 32];
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int n = 0; n < COUNT; ++n)
      if (lane == 0) warp_sums[turn][n][threadIdx.x / 32] = sums[n];
    __syncthreads();
#pragma unroll
    for (int n = 0; n < COUNT; ++n) sums[n] = warp_sum(lane < THREADS / 32 ? warp_sums[turn][n][lane] : 0.0f);
  }
#pragma unroll
  for (int n = 0; n < COUNT; ++n) sums[n] *= 1.0f / GROUP_SIZE;
}
