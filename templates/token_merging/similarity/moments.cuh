{% include "lib/approx.cuh" %}
{% include "lib/tile.cuh" %}
// What the entropy needs to know of some logits t, in base 2: their maximum, Σ 2^u and Σ u 2^u with u = t - maximum.
// Summaries of disjoint sets merge, in a fixed order, into that of their union.
constexpr float MASKED = -1e38f;  // a logit without weight; finite, so that 0 * u is 0

// Masks the columns of a tile of logits that lie beyond its sequence's end. The tile starts at token `first`.
template <int COLUMNS> __forceinline__ void mask_padding(Tile<COLUMNS>& logits, int first, int length) {
  if (first + COLUMNS <= length) return;
  const int reach = length - first - Place(0).column;
  for_places<COLUMNS>([&](Place p) { if (p.across() >= reach) logits[p] = MASKED; });
}

struct Moments {
  float top = MASKED, weight = 0.0f, moment = 0.0f;

  __forceinline__ void add(float logit) {
    const float u = logit - top, power = fast_exp2(u);
    weight += power;
    moment = fmaf(power, u, moment);
  }

  template <int COUNT> static __forceinline__ Moments merge(const Moments (&parts)[COUNT]) {
    Moments all{parts[0].top};
#pragma unroll
    for (int i = 1; i < COUNT; ++i) all.top = fmaxf(all.top, parts[i].top);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const float shift = parts[i].top - all.top, factor = fast_exp2(shift), weight = factor * parts[i].weight;
      all.weight += weight;
      all.moment += fmaf(weight, shift, factor * parts[i].moment);
    }
    return all;
  }

  __forceinline__ float entropy() const { return logf(weight) - float(M_LN2) * moment / weight; }

  // In memory the three fields are `stride` apart.
  static __forceinline__ Moments load(const float* source, int stride) {
    return {source[0], source[stride], source[2 * stride]};
  }

  __forceinline__ void store(float* target, int stride) const {
    target[0] = top, target[stride] = weight, target[2 * stride] = moment;
  }
};

// A token has one slot of `partials` for each summary of its row: one for each sweep. With SYMMETRIC the first slots
// come from the columns of the squares above its own, two from each, and every square from there on counts as a sweep.
__forceinline__ int sweep_slot(int token, int sweep) { return sweep + (SYMMETRIC ? token / 128 : 0); }
