{% include "mamba/step_size.cuh" %}
// A slot's cache holds up to 16 tokens that its state has not yet taken in. Half a warp works on a cache, and its
// lane j on the j-th token.
constexpr int HALF_WARP = 16;
constexpr uint32_t WHOLE_WARP = 0xffffffffu;

template <class Index> __forceinline__ int clamp_count(Index count, int most) {
  return count < 0 ? 0 : count > most ? most : int(count);
}

// How many of the cached tokens stand: the earlier ones, and those of the latest step that were accepted.
__forceinline__ int kept_tokens(const int32_t* counts, const ACCEPTED* accepted, uint32_t sequence) {
  const int earlier = clamp_count(counts[0], CAPACITY), latest = clamp_count(counts[1], CAPACITY - earlier);
{% if has_accepted %}
  return earlier + clamp_count(accepted[sequence], latest);
{% else %}
  return earlier + latest;
{% endif %}
}

// The sequence's row of the pool, or -1 for padding.
__forceinline__ int64_t slot_of(const INDEX* slots, uint32_t sequence, int64_t pad_slot, int64_t slot_count) {
{% if has_slots %}
  const int64_t slot = slots[sequence];
  return slot == pad_slot || slot < 0 || slot >= slot_count ? -1 : slot;
{% else %}
  return sequence;
{% endif %}
}

// What the first `tokens` cached tokens do to a state: h = decay * h + the sum of weight * x B, each token's weight
// being its step, decayed by the steps after it. Those are summed from the end, so that nothing cancels.
struct Decays {
  float decay, weight;

  Decays() = default;
  __forceinline__ Decays(float step, int tokens, float rate) {
    const int lane = threadIdx.x % HALF_WARP;
    const float own = lane < tokens ? step : 0.0f, next = __shfl_down_sync(WHOLE_WARP, own, 1, HALF_WARP);
    float after = lane + 1 < HALF_WARP ? next : 0.0f;
#pragma unroll
    for (int distance = 1; distance < HALF_WARP; distance *= 2) {
      const float further = __shfl_down_sync(WHOLE_WARP, after, distance, HALF_WARP);
      if (lane + distance < HALF_WARP) after += further;
    }
    decay = decay_exp(rate * __shfl_sync(WHOLE_WARP, own + after, 0, HALF_WARP));
    weight = after == 0.0f ? own : own * decay_exp(rate * after);  // a rate of -inf must not make a NaN
  }
};
