// The scalar functions of the Mamba-2 recurrence. None branches, and each keeps a NaN.
constexpr float LOG2_E = M_LOG2E;

// 2^x in one instruction, within two units in the last place; a subnormal result becomes 0.
__forceinline__ float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

__forceinline__ float fast_reciprocal(float x) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(x));
  return reciprocal;
}

// max(x, 0) + ln(1 + e) with e = exp(-|x|), which cannot overflow. The logarithm is the series of 2 atanh(e / (2 + e)),
// which keeps its relative accuracy where e is tiny.
__forceinline__ float softplus(float x) {
  const float e = fast_exp2(-fabsf(x) * LOG2_E), s = e * fast_reciprocal(2.0f + e), square = s * s;
  float series = 2.0f / 13;
#pragma unroll
  for (int power = 11; power > 0; power -= 2) series = fmaf(series, square, 2.0f / power);
  return fmaf(series, s, fmaxf(x, 0.0f));
}

// The step: `biased_dt` is dt + dt_bias, and `low` and `high` are dt_limit. As in torch.clamp, `high` wins.
template <bool SOFTPLUS> __forceinline__ float step_size(float biased_dt, float low, float high) {
  float step = SOFTPLUS ? softplus(biased_dt) : biased_dt;
  step = step < low ? low : step;
  return step > high ? high : step;
}

// 2^exponent, never above 1 unless the exponent is positive.
__forceinline__ float decay_exp2(float exponent) {
  const float power = fast_exp2(exponent);
  return exponent <= 0.0f ? fminf(power, 1.0f) : power;
}

// exp(exponent), likewise: the exponent is a step times A.
__forceinline__ float decay_exp(float exponent) { return decay_exp2(exponent * LOG2_E); }

__forceinline__ float silu(float z) { return z * fast_reciprocal(1.0f + fast_exp2(-z * LOG2_E)); }
