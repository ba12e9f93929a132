{% include "lib/lengths.cuh" %}
{% include "lib/reduce.cuh" %}
{% include "lib/vector.cuh" %}
// What the matmuls need of each token: its norm if NORMS, and if PACKED the padded row that gram.cuh reads.
// An f32 token is first scaled by the power of two that suits f16, so that two halves keep 22 bits at any magnitude.
struct Tokens {
  const T* x;
  int length, row_length;
  f16* packed;
  float *multipliers, *norms;
  Lengths lengths;
  uint32_t sequences;

  // How many of a matrix's tokens are prepared: the real ones, and if PACKED the padding that shares a tile with them.
  __forceinline__ uint32_t needed(uint32_t matrix) const {
    const uint32_t length = lengths[matrix % sequences];
    return PADDED && PACKED ? min((length + WIDTH - 1) / WIDTH * WIDTH, uint32_t(lengths.most)) : length;
  }

  // LANES neighbouring lanes share a token. The whole warp calls it; lanes that have no token pass `present` false.
  template <int LANES, int IN_FLIGHT> __forceinline__ void prepare(int64_t token, bool present) const {
    if (PADDED && present) present = uint32_t(token) % uint32_t(lengths.most) < needed(uint32_t(token) / uint32_t(lengths.most));
    constexpr int COUNT = 16 / sizeof(T), STRIDE = LANES * COUNT;
    using Part = Vector<T, COUNT>;
    const int first = threadIdx.x % LANES * COUNT;
    const T* row = x + token * length;
    const bool whole_vectors = !PACKED || OVERLAPPED || (length % COUNT == 0 && uintptr_t(x) % 16 == 0);

    // Calls use(k, part) for this lane's share of [0, end).
    const auto scan = [&](int end, auto use) {
#pragma unroll 1
      for (int start = first; start < end && present; start += IN_FLIGHT * STRIDE) {
        Part parts[IN_FLIGHT] = {};
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) {
          const int k = start + i * STRIDE;
          if (!whole_vectors) parts[i] = Part::load_first(row + k, length - k);
          else if (k < length) parts[i] = Part::load(row + start + i * STRIDE);
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i)
          if (!PACKED || start + i * STRIDE < end) use(start + i * STRIDE, parts[i]);
      }
    };

{% if SPLIT %}
    float amax = 0.0f;
    scan(length, [&](int, const Part& part) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) amax = fmaxf(amax, fabsf(part[i]));
    });
    const uint32_t exponent = warp_max<LANES>(__float_as_uint(amax)) >> 23;
    const float multiplier = __uint_as_float(min(127 + 14 + 127 - exponent, 253u) << 23);  // amax goes to [2^14, 2^15)
    if (present && first == 0) multipliers[token] = multiplier;
{% else %}
    constexpr float multiplier = 1.0f;
{% endif %}

    float squares[2] = {};
    scan(PACKED ? row_length / (1 + SPLIT) : length, [&](int k, const Part& part) {
      float scaled[COUNT];
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
        scaled[i] = part[i] * multiplier;
        squares[i % 2] = fmaf(scaled[i], scaled[i], squares[i % 2]);
      }
{% if SPLIT %}
      f16* target = packed + token * row_length + 2 * k - first % 32;
      const auto high = Vector<f16, COUNT>::round(scaled);
#pragma unroll
      for (int i = 0; i < COUNT; ++i) scaled[i] -= high[i];
      high.store(target);
      Vector<f16, COUNT>::round(scaled).store(target + 32);
{% elif PACKED %}
      part.store(reinterpret_cast<T*>(packed) + token * row_length + k);
{% endif %}
    });
{% if NORMS %}
    const float norm = sqrtf(warp_sum<LANES>(squares[0] + squares[1]));
    if (present && first == 0) norms[token] = norm;
{% endif %}
  }
};

// From a kernel's arguments.
{% set copies = "packed, multipliers" if PACKED else "nullptr, nullptr" %}
#define TOKENS Tokens{x, int(D), int(ROW_LENGTH), {{ copies }}, {{ "norms" if NORMS else "nullptr" }}, {lengths, N}, uint32_t(B)}
