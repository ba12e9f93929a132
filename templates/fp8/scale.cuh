{% include "fp8/tile.cuh" %}

// The largest magnitude among this thread's elements, ignoring NaN.
__forceinline__ float thread_amax(const Vector<T, WIDTH> (&x)[ROWS]) {
  if constexpr (sizeof(T) == 2) {
    uint32_t pair = 0;
#pragma unroll
    for (int row = 0; row < ROWS; ++row)
      for (uint32_t word : x[row].words) pair = max2<T>(pair, word & 0x7fff7fffu);
    const float2 halves = unpack2<T>(pair);
    return fmaxf(halves.x, halves.y);
  } else {
    float amax = 0.0f;
#pragma unroll
    for (int i = 0; i < ROWS * WIDTH; ++i) amax = fmaxf(amax, fabsf(x[i / WIDTH][i % WIDTH]));
    return amax;
  }
}

// What the block's elements are multiplied by. Non-negative floats compare as their bits do, which `redux` can take.
__forceinline__ float block_multiplier(const Vector<T, WIDTH> (&x)[ROWS], float eps) {
  __shared__ uint32_t partials[BLOCK_DIM / 32];
  const uint32_t of_warp = warp_max(__float_as_uint(thread_amax(x)));
  if (threadIdx.x % 32 == 0) partials[threadIdx.x / 32] = of_warp;
  __syncthreads();
  const float amax = fmaxf(eps, __uint_as_float(warp_max(partials[threadIdx.x % (BLOCK_DIM / 32)])));

  float s = amax == 0.0f ? 1.0f : __fdiv_rn(448.0f, amax);
  if (s == INFINITY) s = {{ {"f32": "FLT_MAX", "f16": "65504.0f", "bf16": "0x1.fep127f"}[T] }};
{% if pow2 %}
  s = __uint_as_float(__float_as_uint(s) & 0x7f800000u);  // s is zero or normal: 448 / FLT_MAX is above 2^-120
{% endif %}
  return s;
}
