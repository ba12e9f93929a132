{% include "lib/vector.cuh" %}
{% include "mamba/silu.cuh" %}
// The convolution for one thread's ITEMS neighbouring channels.
constexpr int ITEMS = {{ THREAD_CHANNELS }};
constexpr int HISTORY = WIDTH - 1;  // how many earlier tokens a result depends on
using Packed = Vector<T, ITEMS>;

// The latest WIDTH tokens, the oldest first. In an unrolled loop `push` moves nothing: the registers change names.
struct Window {
  float tokens[WIDTH][ITEMS] = {};
  template <class Token> __forceinline__ void push(const Token& token) {
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
#pragma unroll
      for (int k = 0; k < HISTORY; ++k) tokens[k][i] = tokens[k + 1][i];
      tokens[HISTORY][i] = token[i];
    }
  }
};

struct Filter {
  Vector<WEIGHT, ITEMS> weights[WIDTH];  // as they lie in memory: each channel's taps together
  Vector<BIAS, ITEMS> biases = {};

  __forceinline__ Filter(const WEIGHT* weight, const BIAS* bias, int64_t channel) {
#pragma unroll
    for (int j = 0; j < WIDTH; ++j) weights[j] = Vector<WEIGHT, ITEMS>::load(weight + channel * WIDTH + j * ITEMS);
{% if has_bias %}
    biases = Vector<BIAS, ITEMS>::load(bias + channel);
{% endif %}
  }

  __forceinline__ float tap(int k, int i) const { return weights[(i * WIDTH + k) / ITEMS][(i * WIDTH + k) % ITEMS]; }

  // Channel i of the window's latest token, before the activation.
  __forceinline__ float apply(const Window& window, int i) const {
    float sum = biases[i];
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) sum = fmaf(tap(k, i), window.tokens[k][i], sum);
    return sum;
  }
};
