{% include "kv_quality/work.cuh" %}

// A block weighs SPAN tokens' values, from each of SIDES caches. A warp keeps the sums of one stripe of 64 columns of
// one cache, four tokens to a load; warps that are left over split the tokens between them.
constexpr int STRIPE = 8 * WIDTH, LOADS = ALIGNED ? 128 / sizeof(Part) : 2;

union Workspace {
  float weights[TEAM][SIDES][SPAN + 2];  // the padding spreads the members over the banks
  double sums[WARPS][TEAM][STRIPE];
};

// Writes the stretch's sums for `stripes` stripes from `first_column` on. `partials` is [query][side][stretch][column];
// the sums of a head's only stretch are its aggregates.
__forceinline__ void weigh_values(Workspace& shared, const Stretch& work, const F* raw, const F* decoded, int width,
                                  int first_column, int stripes, double* partials, float* aggregates, int64_t stretches) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int kinds = SIDES * stripes, slices = WARPS / kinds, side = warp % SIDES, member = supplied_member();
  const int across = TEAM == 1 ? lane % 8 : lane / 4, down = TEAM == 1 ? lane / 8 : lane % 4;
  const int column = first_column + warp % kinds / SIDES * STRIPE + across * WIDTH;
  const F* source = (side ? decoded : raw) + column;

  double sums[WIDTH][PER_LANE] = {};
#pragma unroll 1
  for (int first = warp / kinds * 4 * LOADS; first < work.tokens; first += slices * 4 * LOADS) {
    Part parts[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      const int token = first + 4 * i + down;
      parts[i] = load_part(source + token * width, token < work.tokens ? width - column : 0);
    }
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      const int token = first + 4 * i + down;
      const double weight = token < work.tokens && member < work.members ? shared.weights[member][side][token] : 0.0f;
#pragma unroll
      for (int j = 0; j < WIDTH; j += 2) accumulate(sums[j], sums[j + 1], widen(parts[i], j), widen(parts[i], j + 1), weight);
    }
  }

  // Add up the slices, always in the same order.
  __syncthreads();
#pragma unroll
  for (int j = 0; j < WIDTH; ++j) {
    if constexpr (TEAM == 1) {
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
