{% include "kv_quality/work.cuh" %}

// A block weighs SPAN tokens' values, from each of SIDES caches. A warp keeps the sums of one stripe of 64 columns of
// one cache, four tokens to a load; warps that are left over split the tokens between them.
constexpr int STRIPE = 8 * WIDTH;

union Workspace {
  float weights[QUERIES][SIDES][SPAN + 2];  // the padding spreads the members over the banks
  double sums[WARPS][QUERIES][STRIPE];
};

// Writes the stretch's sums for `stripes` stripes from `first_column` on. `partials` is [query][side][stretch][column];
// the sums of a head's only stretch are its aggregates.
template <class Raw, class Decoded>
__forceinline__ void weigh_values(Workspace& shared, const WorkItem& work, const Raw* raw, const Decoded* decoded, int width,
                                  int first_column, int stripes, double* partials, float* aggregates, int64_t stretches) {
  constexpr int LOADS = ALIGNED ? 128 / (WIDTH * WIDER<Raw, Decoded>) : 2;  // one order of additions for both caches
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int kinds = SIDES * stripes, slices = WARPS / kinds, side = warp % SIDES, member = supplied_member();
  const int across = QUERIES == 1 ? lane % 8 : lane / 4, down = QUERIES == 1 ? lane / 8 : lane % 4;
  const int column = first_column + warp % kinds / SIDES * STRIPE + across * WIDTH;

  double sums[WIDTH][PER_LANE] = {};
  const auto add = [&](const auto* cache) {
    const auto* source = cache + column;  // added by the caller instead, it has the assembler put off some of the loads
#pragma unroll 1
    for (int first = warp / kinds * 4 * LOADS; first < work.common; first += slices * 4 * LOADS) {
      decltype(load_part(source, 0)) parts[LOADS];
#pragma unroll
      for (int i = 0; i < LOADS; ++i) {
        const int token = first + 4 * i + down;
        parts[i] = load_part(source + token * width, token < work.common ? width - column : 0);
      }
#pragma unroll
      for (int i = 0; i < LOADS; ++i) {
        const int token = first + 4 * i + down;
        const double weight = token < work.common && member < work.members ? shared.weights[member][side][token] : 0.0f;
#pragma unroll
        for (int j = 0; j < WIDTH; j += 2) accumulate(sums[j], sums[j + 1], widen(parts[i], j), widen(parts[i], j + 1), weight);
      }
    }
    // The tokens that only some members see stay off the tensor cores, where a weight of 0 would not stop a NaN.
    if constexpr (WorkItem::RAGGED) {
      const int seen[2] = {work.tokens_of(2 * down), work.tokens_of(2 * down + 1)};
#pragma unroll 4
      for (int token = work.common + warp / kinds; token < work.tokens; token += slices) {
        const auto part = load_part(source + token * width, width - column);
#pragma unroll
        for (int i = 0; i < PER_LANE; ++i) {
          if (token >= seen[i]) continue;
          const double weight = shared.weights[2 * down + i][side][token];
#pragma unroll
          for (int j = 0; j < WIDTH; ++j) sums[j][i] = fma(widen(part, j), weight, sums[j][i]);
        }
      }
    }
  };
  if constexpr (is_same<Raw, Decoded>) add(side ? decoded : raw);
  else if (side) add(decoded);
  else add(raw);

  // Add up the slices, always in the same order.
  __syncthreads();
#pragma unroll
  for (int j = 0; j < WIDTH; ++j) {
    if constexpr (QUERIES == 1) {
      sums[j][0] += __shfl_xor_sync(~0u, sums[j][0], 8);
      sums[j][0] += __shfl_xor_sync(~0u, sums[j][0], 16);
    }
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i)
      if (2 * down + i < work.members) shared.sums[warp][2 * down + i][across * WIDTH + j] = sums[j][i];
  }
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i < work.members * kinds * STRIPE; i += THREADS) {
    const int kind = i / STRIPE % kinds, whose = i / STRIPE / kinds, target = first_column + kind / SIDES * STRIPE + i % STRIPE;
    double sum = 0.0;
#pragma unroll 1
    for (int from = kind; from < WARPS; from += kinds) sum += shared.sums[from][whose][i % STRIPE];
    if (target >= width) continue;
    const int64_t place = (((work.query + whose) * SIDES + kind % SIDES) * stretches + work.index) * width + target;
    if (stretches == 1) aggregates[place] = sum;
    else partials[place] = sum;
  }
}
