{% include "mamba/ssd/tokens.cuh" %}
// The gradients of the recurrence as it stands, for any size and with no tensor cores. Each kernel takes the state h
// forward through a sequence, and then its gradient g in reverse, keeping them in f64 in the scratch array `running`:
//
//   h[t] = decay[t] h[t - 1] + step[t] x[t] B[t]^T,    g[t] = decay[t + 1] g[t + 1] + dy[t] C[t]^T
//
// With seq_idx these kernels also follow the chunked ones, and run only if those met a value that is not finite
// (`spoiled`). Chunks part sequences by a decay of zero, which does not stop a NaN.

// What a token does to the state.
struct Transition {
  float step;
  double decay;
  bool restarts;

  __forceinline__ Transition(const HeadSteps& source, int64_t token) : step(source.step(token)), restarts(source.restarts(token)) {
    const float exponent = step * source.rate;
    decay = fabsf(exponent) < 0.5f ? 1.0 + expm1f(exponent) : decay_exp(exponent);
  }
  __forceinline__ double decayed(double value) const { return restarts ? 0.0 : decay * value; }
};

// The sum of one value from each warp of the block, in a fixed order.
__forceinline__ double sum_over_warps(double value) {
  __shared__ double values[32];
  __syncthreads();
  if (threadIdx.x % 32 == 0) values[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_sum(threadIdx.x % 32 < blockDim.x / 32 ? values[threadIdx.x % 32] : 0.0);
}
