{% include "lib/mma.cuh" %}
{% include "lib/vector.cuh" %}
// A 16 x 16 matrix of T spread over a warp, in the order of an accumulator: element i is at fragment_row(i) and
// fragment_column(i). In shared memory its rows are PITCH elements apart.
using Fragment = Vector<T, 8>;

template <bool TRANSPOSE, int PITCH> __forceinline__ Fragment load_fragment(const T* corner) {
  Fragment fragment;
{% if T == "f32" %}
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    const int row = fragment_row(i), column = fragment_column(i);
    const float2 pair = TRANSPOSE ? make_float2(corner[column * PITCH + row], corner[(column + 1) * PITCH + row])
                                  : *reinterpret_cast<const float2*>(corner + row * PITCH + column);
    fragment.words[i] = __float_as_uint(pair.x), fragment.words[i + 1] = __float_as_uint(pair.y);
  }
{% else %}
  const int lane = threadIdx.x % 32;
  if constexpr (TRANSPOSE) ldmatrix_trans(fragment.words, corner + (lane % 8 + lane / 16 * 8) * PITCH + lane / 8 % 2 * 8);
  else ldmatrix(fragment.words, corner + lane % 16 * PITCH + lane / 16 * 8);
{% endif %}
  return fragment;
}

// sum += a b^T.
__forceinline__ void multiply(float (&sum)[8], const Fragment& a, const Fragment& b) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    auto& d = reinterpret_cast<float(&)[4]>(sum[4 * half]);
{% if T == "f32" %}
    // Three tf32 matmuls of high and low parts. Tensor cores truncate their sums, so long sums stay outside them.
    float product[4] = {};
#pragma unroll
    for (int k = 0; k < 8; k += 4) {
      const float values[6] = {a[k], a[k + 2], a[k + 1], a[k + 3], b[k + 2 * half], b[k + 2 * half + 1]};
      uint32_t high[6], low[6];
#pragma unroll
      for (int i = 0; i < 6; ++i) {
        high[i] = (__float_as_uint(values[i]) + 0x1000u) & 0xffffe000u;  // a NaN survives in the low part
        low[i] = __float_as_uint(values[i] - __uint_as_float(high[i]));
      }
      mma_m16n8k8_tf32(product, {low[0], low[1], low[2], low[3]}, high[4], high[5]);
      mma_m16n8k8_tf32(product, {high[0], high[1], high[2], high[3]}, low[4], low[5]);
      mma_m16n8k8_tf32(product, {high[0], high[1], high[2], high[3]}, high[4], high[5]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) d[i] += product[i];
{% else %}
    mma_m16n8k16<T>(d, a.words, b.words[half], b.words[half + 2]);
{% endif %}
  }
}
