{% include "kv_quality/order.cuh" %}
{% include "lib/reduce.cuh" %}

// 1 / 13! down to 1 / 2!. As literals, each would cost two more instructions at every use.
__constant__ double TAYLOR[] = {1 / 6227020800.0, 1 / 479001600.0, 1 / 39916800.0, 1 / 3628800.0, 1 / 362880.0, 1 / 40320.0,
                                1 / 5040.0,       1 / 720.0,       1 / 120.0,      1 / 24.0,      1 / 6.0,      1 / 2.0};

// exp(logit - largest) to f64 accuracy, as 2^n exp(r) with |r| <= ln 2 / 2, in half of exp()'s instructions. The
// argument is never positive, and below -700 it can move neither a sum of at least 1 nor an f32 probability.
__forceinline__ double exponential(float logit, float largest) {
  constexpr double ROUNDER = 0x1.8p52, LN2_REST = 0x1.abc9e3b39803fp-56;
  const float difference = __fsub_rn(logit, largest);
  const double x = difference < -700.0f ? -700.0f : difference;
  const double shifted = fma(x, M_LOG2E, ROUNDER), n = shifted - ROUNDER;
  const double r = fma(n, -LN2_REST, fma(n, -M_LN2, x));
  double series = TAYLOR[0];
#pragma unroll
  for (int i = 1; i < 12; ++i) series = fma(series, r, TAYLOR[i]);
  return fma(fma(series, r, 1.0), r, 1.0) * __hiloint2double(uint32_t(__double2loint(shifted) + 1023) << 20, 0);
}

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
