{% include "fp8/scale.cuh" %}
{% include "fp8/tile.cuh" %}

// What the block's elements are multiplied by. Non-negative floats compare as their bits do, which `redux` can take.
__forceinline__ float block_multiplier(const Vector<T, WIDTH> (&x)[ROWS], float eps) {
  __shared__ uint32_t partials[BLOCK_DIM / 32];
  const uint32_t of_warp = warp_max(__float_as_uint(thread_amax<ROWS>(x)));
  if (threadIdx.x % 32 == 0) partials[threadIdx.x / 32] = of_warp;
  __syncthreads();
  return multiplier(fmaxf(eps, __uint_as_float(warp_max(partials[threadIdx.x % (BLOCK_DIM / 32)]))));
}
