{% include "attention/order.cuh" %}
{% include "lib/reduce.cuh" %}

__forceinline__ double exponential(float logit, float largest) { return exp(double(__fsub_rn(logit, largest))); }

// The largest logit of a row, from the peaks of its runs. The whole block calls it.
__forceinline__ float largest_logit(const uint32_t* peaks, int runs) {
  uint32_t largest = 0;
#pragma unroll 4
  for (int run = threadIdx.x; run < runs; run += THREADS) largest = max(largest, peaks[run]);
  return from_ordered(block_max<THREADS>(largest));
}

// Calls visit(token, exponential) for this thread's tokens. A row's blocks take turns, THREADS tokens each.
template <class Logit, class Visit>
__forceinline__ void for_share(const Logit* row, int64_t tokens, int share, int shares, float largest, Visit visit) {
  constexpr int AHEAD = 4;
  const uint32_t stride = shares * THREADS;
  for (uint32_t first = share * THREADS + threadIdx.x; first < tokens; first += AHEAD * stride) {
    float logits[AHEAD];
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) logits[i] = first + i * stride < tokens ? float(row[first + i * stride]) : 0.0f;
#pragma unroll
    for (int i = 0; i < AHEAD; ++i)
      if (first + i * stride < tokens) visit(first + i * stride, exponential(logits[i], largest));
  }
}

template <class Logit>
__forceinline__ double share_total(const Logit* row, int64_t tokens, int share, int shares, float largest) {
  double total = 0.0;
  for_share(row, tokens, share, shares, largest, [&](uint32_t, double e) { total += e; });
  return block_sum<THREADS>(total);
}

// What turns a row's exponentials into probabilities. A whole warp calls it.
__forceinline__ double normaliser(const double* totals, int shares) {
  double total = 0.0;
#pragma unroll 4
  for (int share = threadIdx.x % 32; share < shares; share += 32) total += totals[share];
  return 1.0 / warp_sum(total);
}
