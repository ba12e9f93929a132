// Reductions in a fixed order, so that results repeat bit for bit. Every thread must call them, and each gets the result.
struct Sum { template <class V> __forceinline__ V operator()(V a, V b) const { return a + b; } };
struct Max { template <class V> __forceinline__ V operator()(V a, V b) const { return max(a, b); } };  // ignores NaN
struct Min { template <class V> __forceinline__ V operator()(V a, V b) const { return min(a, b); } };

// Over each group of WIDTH neighbouring lanes.
template <int WIDTH = 32, class V, class Combine> __forceinline__ V warp_reduce(V value, Combine combine) {
#pragma unroll
  for (int distance = WIDTH / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(0xffffffffu, value, distance));
  return value;
}

{% if ARCH >= 80 %}
template <> __forceinline__ uint32_t warp_reduce<32>(uint32_t value, Max) { return __reduce_max_sync(0xffffffffu, value); }
template <> __forceinline__ int32_t warp_reduce<32>(int32_t value, Max) { return __reduce_max_sync(0xffffffffu, value); }

{% endif %}
template <int WIDTH = 32, class V> __forceinline__ V warp_sum(V value) { return warp_reduce<WIDTH>(value, Sum()); }
template <int WIDTH = 32, class V> __forceinline__ V warp_max(V value) { return warp_reduce<WIDTH>(value, Max()); }

// The sum over this lane and those before it in its group of WIDTH: the one function here whose result differs between lanes.
template <int WIDTH = 32, class V> __forceinline__ V warp_prefix_sum(V value) {
#pragma unroll
  for (int distance = 1; distance < WIDTH; distance *= 2) {
    const V before = __shfl_up_sync(0xffffffffu, value, distance, WIDTH);
    if (threadIdx.x % WIDTH >= distance) value += before;
  }
  return value;
}

// Over a one-dimensional block of THREADS threads. It has its own barriers, so it can be called again at once.
template <int THREADS, class V, class Combine> __forceinline__ V block_reduce(V value, Combine combine) {
  static_assert(THREADS % 32 == 0, "a block reduction needs whole warps");
  value = warp_reduce(value, combine);
  if constexpr (THREADS > 32) {
    __shared__ V partials[THREADS / 32];
    if (threadIdx.x % 32 == 0) partials[threadIdx.x / 32] = value;
    __syncthreads();
    if constexpr (THREADS == 512 || THREADS == 1024) {
      value = warp_reduce<THREADS / 32>(partials[threadIdx.x % (THREADS / 32)], combine);
    } else {
      value = partials[0];
#pragma unroll
      for (int warp = 1; warp < THREADS / 32; ++warp) value = combine(value, partials[warp]);
    }
    __syncthreads();
  }
  return value;
}

template <int THREADS, class V> __forceinline__ V block_sum(V value) { return block_reduce<THREADS>(value, Sum()); }
template <int THREADS, class V> __forceinline__ V block_max(V value) { return block_reduce<THREADS>(value, Max()); }
