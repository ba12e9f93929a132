{% include "lib/vector.cuh" %}
{% include "mamba/step_size.cuh" %}
{% include "mamba/ssd/work.cuh" %}
// The chunked form of the recurrence. Within a chunk, let cumulative[i] be the sum of step * A over tokens 0 to i. Then
//
//   masked[i][j] = (C[i] . B[j]) exp(cumulative[i] - cumulative[j]) step[j] for j <= i, and 0 otherwise
//   y^T       = (state C^T) * carry + x^T masked^T + D x^T,   with carry[i]  = exp(cumulative[i])
//   state     = state * carry[last] + (x^T * weight) B,    with weight[j] = exp(cumulative[last] - cumulative[j]) step[j]
//
// With y transposed, the state is only ever an accumulator or a left operand, so it never leaves the registers.

// A warp holds 16 rows of an accumulator. These give the place of a thread's element `i`.
__forceinline__ int fragment_row(int i) { return threadIdx.x % 32 / 4 + i / 2 % 2 * 8; }
__forceinline__ int fragment_column(int i) { return threadIdx.x % 4 * 2 + i % 2 + i / 4 * 8; }

// One token's log decay, in powers of two. The floor already gives a decay of 0, and keeps cumulative decays small enough
// for their differences to be accurate.
__forceinline__ float log_decay(float step, float rate) {
  const float change = step * rate * LOG2_E;
  return change < -160.0f ? -160.0f : change;
}

// Inclusive sums over each WIDTH lanes. In f64, so that rounded sums never rise and lift a decay above 1.
template <int WIDTH> __forceinline__ double running_sum(double value) {
#pragma unroll
  for (int distance = 1; distance < WIDTH; distance *= 2) {
    const double earlier = __shfl_up_sync(~0u, value, distance, WIDTH);
    if (threadIdx.x % WIDTH >= distance) value += earlier;
  }
  return value;
}

// Calls visit(i, offset) for the thread's elements of a head's [HEAD_DIM][STATE_DIM] state, in runs of RUN.
template <int COUNT, int RUN, class Visit> __forceinline__ void for_state(int channel, Visit visit) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = channel + fragment_row(2 * half);
    if (HEAD_DIM % 64 && row >= HEAD_DIM) continue;
#pragma unroll
    for (int i = 0; i < COUNT; i += RUN) {
      if (i / 2 % 2 == half && (i / 4 * 8 + 8 <= STATE_DIM || fragment_column(i) < STATE_DIM))
        visit(i, row * STATE_DIM + fragment_column(i));
    }
  }
}

// The state after the first `pieces` pieces: the initial state, if there is one, carried through their summaries.
// `index` counts heads over all sequences, and each head has `summaries`.
template <int RUN, int COUNT>
__forceinline__ void enter_state(float (&state)[COUNT], int channel, int64_t index, bool has_initial, const float* initial,
                                 const float* piece_states, const float* piece_decays, int pieces, int summaries) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) state[i] = 0.0f;
#pragma unroll 1
  for (int earlier = has_initial ? -1 : 0; earlier < pieces; ++earlier) {
    const int64_t summary = index * summaries + earlier;
    const float* source = earlier < 0 ? initial + index * HEAD_DIM * STATE_DIM : piece_states + summary * HEAD_DIM * STATE_DIM;
    const float decay = earlier < 0 ? 0.0f : piece_decays[summary];
    for_state<COUNT, RUN>(channel, [&](int i, int offset) {
      const auto values = Vector<float, RUN>::load(source + offset);
#pragma unroll
      for (int k = 0; k < RUN; ++k) state[i + k] = fmaf(state[i + k], decay, values[k]);
    });
  }
}

template <int RUN, int COUNT>
__forceinline__ void store_state(const float (&state)[COUNT], int channel, int64_t index, float* states) {
  float* target = states + index * HEAD_DIM * STATE_DIM;
  for_state<COUNT, RUN>(channel, [&](int i, int offset) {
    Vector<float, RUN>::round(reinterpret_cast<const float(&)[RUN]>(state[i])).store(target + offset);
  });
}
