{% include "fp8/parts.cuh" %}

// The largest magnitude in some vectors, ignoring NaN.
template <int VECTORS, class Element, int COUNT> __forceinline__ float thread_amax(const Vector<Element, COUNT>* x) {
  if constexpr (sizeof(Element) == 2) {
    uint32_t pair = 0;
#pragma unroll
    for (int i = 0; i < VECTORS; ++i)
      for (uint32_t word : x[i].words) pair = max2<Element>(pair, word & 0x7fff7fffu);
    const float2 halves = unpack2<Element>(pair);
    return fmaxf(halves.x, halves.y);
  } else {
    float amax = 0.0f;
#pragma unroll
    for (int i = 0; i < VECTORS * COUNT; ++i) amax = fmaxf(amax, fabsf(x[i / COUNT][i % COUNT]));
    return amax;
  }
}

// What the elements of a block or group are multiplied by, if this is their largest magnitude.
__forceinline__ float multiplier(float amax) {
  float s = amax == 0.0f ? 1.0f : __fdiv_rn(448.0f, amax);
  if (s == INFINITY) s = {{ {"f32": "FLT_MAX", "f16": "65504.0f", "bf16": "0x1.fep127f"}[T] }};
{% if pow2 %}
  s = __uint_as_float(__float_as_uint(s) & 0x7f800000u);  // s is zero or normal: 448 / FLT_MAX is above 2^-120
{% endif %}
  return s;
}

template <class Element, int COUNT> __forceinline__ Vector<e4m3, COUNT> encode(const Vector<Element, COUNT>& x, float s) {
  float scaled[COUNT];
#pragma unroll
  for (int i = 0; i < COUNT; ++i) scaled[i] = __fmul_rn(x[i], s);
  return Vector<e4m3, COUNT>::round(scaled);
}
