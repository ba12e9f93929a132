// The work of a token thread: all that one channel of one chunk needs apart from the state.

// y[t] = decay[t] (C[t] . h) + local[t], waiting for C[t] . h.
struct Pending { float decay[CHUNK], local[CHUNK]; };

struct Channel {
  int index;
  float rate, ceiling, skip;

  // The rate is in base 2, and finite, so that a padded token's step of 0 gives a decay of 1.
  __forceinline__ Channel(int index_in_tile, float A, float D) : index(index_in_tile), rate(A * LOG2_E), skip(D) {
    rate = rate < -FLT_MAX ? -FLT_MAX : rate > FLT_MAX ? FLT_MAX : rate;
    ceiling = A <= 0.0f ? 1.0f : A * INFINITY;
  }

  __forceinline__ float decay_over(float step) const { return fminf(fast_exp2(step * rate), ceiling); }

  template <bool FP8> __forceinline__ Pending prepare(const Inputs& inputs, int chunk, Exchange& exchange) const {
    Pending pending;
    float w[CHUNK], steps;
#pragma unroll
    for (int t = 0; t < CHUNK; ++t) {
      const float u = channel_input<FP8>(inputs.u[chunk * CHUNK + t][index]);
      const float step = softplus(inputs.dt[chunk * CHUNK + t][index]), decay = decay_over(step);
      steps = t == 0 ? step : steps + step;
      pending.decay[t] = t == 0 ? decay : decay * pending.decay[t - 1];
      const float4 left = inputs.overlaps[chunk][t][0], right = inputs.overlaps[chunk][t][t / 4];
      const float overlap[CHUNK] = {left.x, left.y, left.z, left.w, right.x, right.y, right.z, right.w};
      pending.local[t] = skip * u;
#pragma unroll
      for (int s = 0; s <= t; ++s) {
        w[s] = s < t ? decay * w[s] : step * u;
        pending.local[t] = fmaf(overlap[s], w[s], pending.local[t]);
      }
    }
#pragma unroll
    for (int t = 0; t < CHUNK; t += 2) exchange.pairs[t / 2][index] = make_float2(w[t], w[t + 1]);
    exchange.decay[index] = decay_exp2(steps * rate);  // with more care than the others, since its error stays in the state
    return pending;
  }

  // Writes y for the chunk's first `tokens` tokens.
  __forceinline__ void finish(const Pending& pending, const Exchange& exchange, T* y, int64_t stride,
                              int tokens) const {
    T results[CHUNK];
#pragma unroll
    for (int t = 0; t < CHUNK; ++t) {
      const float2 pair = exchange.pairs[t / 2][index];
      results[t] = fmaf(pending.decay[t], t % 2 ? pair.y : pair.x, pending.local[t]);
    }
    if (tokens >= CHUNK) {
#pragma unroll
      for (int t = 0; t < CHUNK; ++t, y += stride) *y = results[t];
    } else {
#pragma unroll
      for (int t = 0; t < CHUNK - 1; ++t, y += stride)
        if (t < tokens) *y = results[t];
    }
  }
};
