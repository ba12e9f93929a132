{% include "lib/approx.cuh" %}
// SiLU and its derivative at one point, from one exponential.
struct Silu {
  float value, slope;
  __forceinline__ explicit Silu(float z) {
    // Capped below infinity, so that 1 - sigmoid can be taken as a product, which does not cancel.
    const float odds = fast_exp2(fminf(-z * float(M_LOG2E), 127.0f)), sigmoid = fast_reciprocal(1.0f + odds);
    value = z * sigmoid;
    slope = fmaf(value, odds * sigmoid, sigmoid);
  }
};
