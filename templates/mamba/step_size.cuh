{% include "lib/approx.cuh" %}
// The scalar functions of the Mamba-2 recurrence. None branches, and each keeps a NaN.
constexpr float LOG2_E = M_LOG2E;

// max(x, 0) + ln(1 + e) with e = exp(-|x|), which cannot overflow. The polynomial is the minimax one for ln(1 + e) / e
// on [0, 1], within 4e-8, so the result keeps its relative accuracy where e is tiny.
__forceinline__ float softplus(float x) {
  constexpr float COEFFICIENTS[] = {0.0053648166f, -0.030065764f, 0.07920449f,  -0.13753799f, 0.19153653f,
                                    -0.24857163f,  0.33321324f,   -0.49999648f, 1.0f};
  const float e = fast_exp2(-fabsf(x) * LOG2_E);
  float quotient = COEFFICIENTS[0];
#pragma unroll
  for (int i = 1; i < 9; ++i) quotient = fmaf(quotient, e, COEFFICIENTS[i]);
  return fmaf(quotient, e, fmaxf(x, 0.0f));
}

// The step: `biased_dt` is dt + dt_bias, and `low` and `high` are dt_limit. As in torch.clamp, `high` wins.
template <bool SOFTPLUS> __forceinline__ float step_size(float biased_dt, float low, float high) {
  float step = SOFTPLUS ? softplus(biased_dt) : biased_dt;
  step = step < low ? low : step;
  return step > high ? high : step;
}

// 2^exponent, never above 1 unless the exponent is positive. Near 1 the instruction's error is a bias, which a state
// with a long memory would add up thousands of times, so there it is a series.
__forceinline__ float decay_exp2(float exponent) {
  const float series = fmaf(fmaf(fmaf(0.0555041087f, exponent, 0.240226507f), exponent, float(M_LN2)), exponent, 1.0f);
  return fabsf(exponent) < 0x1p-6f ? series : fast_exp2(exponent);
}

// exp(exponent), likewise: the exponent is a step times A.
__forceinline__ float decay_exp(float exponent) { return decay_exp2(exponent * LOG2_E); }

__forceinline__ float sigmoid(float z) { return fast_reciprocal(1.0f + fast_exp2(-z * LOG2_E)); }
__forceinline__ float silu(float z) { return z * sigmoid(z); }
__forceinline__ float silu_slope(float z) { return sigmoid(z) * fmaf(z, sigmoid(-z), 1.0f); }
