{% include "lib/philox.cuh" %}
{% include "lib/reduce.cuh" %}

// The inner logarithm needs relative accuracy near 1, which the fast one lacks; the outer needs only absolute accuracy.
__forceinline__ float gumbel(float uniform) { return -__logf(-logf(uniform)); }

// exp((value - largest) / temperature). Dividing last keeps a tiny temperature from overflowing.
struct Boltzmann {
  float rate;
  __forceinline__ explicit Boltzmann(float temperature) : rate(fminf(float(M_LOG2E) / temperature, FLT_MAX)) {}
  __forceinline__ float operator()(float value, float largest) const { return exp2f((value - largest) * rate); }
};

// A block adds noise to elements [first, first + count) and keeps them in `noisy`; this gives the largest.
// That is finite even if all are masked with -inf, so that such elements weigh 0.
template <int BLOCK, class Element>
__forceinline__ float add_noise(const Element* saliency, int64_t first, int count, const Philox& philox, float* noisy) {
  float largest = -FLT_MAX;
#pragma unroll 4
  for (int i = threadIdx.x; i < count; i += BLOCK) {
    const float value = float(saliency[first + i]) + gumbel(philox.uniform(first + i));
    noisy[i] = value;
    largest = fmaxf(largest, value);
  }
  return block_max<BLOCK>(largest);
}
