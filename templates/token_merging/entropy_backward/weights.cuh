{% include "lib/vector.cuh" %}
{% include "token_merging/similarity/gram.cuh" %}
{% include "token_merging/similarity/margins.cuh" %}
{% include "token_merging/similarity/moments.cuh" %}
// The gradient of one matrix of tokens X is W X, with W[i][j] = f_i(t) + f_j(t) for the logit t of tokens i and j, in
// base 2. f_i(t) = slope_i 2^u (u - mean_i), with u = t - top_i, is the slope of token i's entropy along that logit, times
// its gradient. Where attention is sharp, u and the mean are both near 0, so nothing cancels.
//
// W waits in scratch as images of WeightStage::rows. Those are not swizzled, so each 8 x 8 piece, which a warp holds in
// one register, is 128 bytes in a row. With SPLIT an image holds the high f16 halves of 32 columns, then their low halves.
struct WeightStage {
  static constexpr bool TRANSPOSED = true;
  SwizzledTile<GramElement, GRAM_ROWS, GRAM_STEP, 16> rows;
  SwizzledTile<GramElement, GRAM_STEP, WIDTH> columns;  // of X
};
using WeightImage = decltype(WeightStage::rows);
static_assert(sizeof(WeightStage) == sizeof(GramStage), "both matmuls use one ring of stages");

// How many images the weights of `tokens` columns take.
__forceinline__ int image_count(int tokens) { return (tokens + GRAM_STEP - 1) / GRAM_STEP * (1 + SPLIT); }

// The first of this thread's two rows in a tile. The other is 8 further on.
__forceinline__ int row_in_tile() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }

struct Coefficients {
  Margins tops, means, slopes;
{% if SPLIT %}
  Margins multipliers;  // what the tokens were scaled by
{% endif %}
};

constexpr int PANEL = 8 * GRAM_ROWS;  // the elements of 8 columns of an image
using WeightPair = Vector<GramElement, 2>;

// Stores this thread's weights in columns 8j onward of a tile, from the tile's first image on. `half` picks the row.
__forceinline__ WeightPair store_weights(WeightImage* images, int j, int half, const float (&pair)[2]) {
  GramElement* target = images->at(row_in_tile(), threadIdx.x % 4 * 2) + (SPLIT ? j + j / 4 * 4 : j) * PANEL + 64 * half;
  const auto high = WeightPair::round(pair);
  high.store(target);
  if constexpr (SPLIT) WeightPair::round({pair[0] - high[0], pair[1] - high[1]}).store(target + 4 * PANEL);
  return high;
}

// Computes a tile of W, and calls use(j, half, pair) for each two weights. `coefficients` is coefficients.cu.j2's, in
// planes `plane` apart. Unless SPLIT, the logits have the same bits as the forward's.
template <class Use>
__forceinline__ void compute_weights(Gram& gram, const GramTile& tile, int tokens, float factor, const float* coefficients,
                                     int64_t plane, const float* multipliers, Use use) {
  Coefficients& c = gram.workspace<Coefficients>();
  const auto fetch = [&] {
    c.tops.fetch(coefficients, tile, tokens, gram.group);
    c.means.fetch(coefficients + plane, tile, tokens, gram.group);
    c.slopes.fetch(coefficients + 2 * plane, tile, tokens, gram.group);
{% if SPLIT %}
    c.multipliers.fetch(multipliers, tile, tokens, gram.group);
{% endif %}
  };
  float d[WIDTH / 2];
  multiply_and_fetch(gram, d, tile, fetch, NoOtherWork{});
  group_sync(gram.group);
#pragma unroll
  for (int i = 0; i < WIDTH / 2; ++i) {
{% if SPLIT %}
    d[i] = c.multipliers.unscaled(d[i], i);
{% endif %}
    d[i] = __fmul_rn(d[i], factor);
  }
  mask_padding(d, tile);

  const auto term = [](float logit, float top, float mean, float slope) {
    float u = logit - top;
    // Split matmuls add in an order that depends on the kernel and on which token is the row, so the forward's top logit
    // may come out a little different here. Where it has all of the attention, that difference would be the whole gradient.
    if (SPLIT && fabsf(u) <= 4e-6f * fabsf(top)) u = 0.0f;
    return slope * (__saturatef(fast_exp2(u)) * (u - mean));
  };
  const float tops[2] = {c.tops.row(0), c.tops.row(2)}, means[2] = {c.means.row(0), c.means.row(2)};
  const float slopes[2] = {c.slopes.row(0), c.slopes.row(2)};
#pragma unroll
  for (int j = 0; j < WIDTH / 8; ++j) {
    if (8 * j == GRAM_ROWS && tile.corner) break;
    const float2 top = c.tops.column_pair(4 * j), mean = c.means.column_pair(4 * j), slope = c.slopes.column_pair(4 * j);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float left = d[4 * j + 2 * half], right = d[4 * j + 2 * half + 1];
      const float pair[2] = {term(left, tops[half], means[half], slopes[half]) + term(left, top.x, mean.x, slope.x),
                             term(right, tops[half], means[half], slopes[half]) + term(right, top.y, mean.y, slope.y)};
      use(j, half, pair);
    }
  }
}

// Stores a tile of the gradient: `value(i)` for d[i], or zero in a row of padding.
template <class Value>
__forceinline__ void store_gradient(T* matrix, const GramTile& tile, int tokens, int width, Value value) {
  const int column = tile.column + threadIdx.x % 4 * 2;
  const bool whole_pairs = tile.column + WIDTH <= width && width % 2 == 0 && uintptr_t(matrix) % (2 * sizeof(T)) == 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = tile.row + row_in_tile() + 8 * half;
    if (row >= tokens) continue;
    T* target = matrix + int64_t(row) * width + column;
    const auto pair = [&](int j) {
      const auto values = Vector<T, 2>::round({value(4 * j + 2 * half), value(4 * j + 2 * half + 1)});
      return PADDED && row >= tile.length ? Vector<T, 2>::zeros() : values;
    };
    if (whole_pairs) {
#pragma unroll
      for (int j = 0; j < WIDTH / 8; ++j) pair(j).store(target + 8 * j);
    } else {
#pragma unroll
      for (int j = 0; j < WIDTH / 8; ++j) pair(j).store_first(target + 8 * j, width - column - 8 * j);
    }
  }
}
