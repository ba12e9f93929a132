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

// 2^exponent, never above 1 unless the exponent is positive.
__forceinline__ float decay_exp2(float exponent) {
  const float power = fast_exp2(exponent);
  return exponent <= 0.0f ? fminf(power, 1.0f) : power;
}

// exp(exponent), likewise: the exponent is a step times A.
__forceinline__ float decay_exp(float exponent) { return decay_exp2(exponent * LOG2_E); }

__forceinline__ float silu(float z) { return z * fast_reciprocal(1.0f + fast_exp2(-z * LOG2_E)); }
