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

struct Coefficients {
  Margins tops, means, slopes;
{% if SPLIT %}
  Margins multipliers;  // what the tokens were scaled by
{% endif %}
};

constexpr int PANEL = 8 * GRAM_ROWS;  // the elements of 8 columns of an image
using WeightPair = Vector<GramElement, 2>;

// Stores the weights at an even column and the next. `images` starts with the tile's first.
__forceinline__ WeightPair store_weights(WeightImage* images, Place p, const float (&pair)[2]) {
  const int column = SPLIT ? p.across() + p.across() / 32 * 32 : p.across();
  GramElement* target = images->at(row_in_tile() + Place(0).row, Place(0).column) + column / 8 * PANEL + p.down() * WeightImage::PITCH;
  const auto high = WeightPair::round(pair);
  high.store(target);
  if constexpr (SPLIT) WeightPair::round({pair[0] - high[0], pair[1] - high[1]}).store(target + 4 * PANEL);
  return high;
}

// Computes a tile of W, and calls use(place, pair) for each two weights. `coefficients` is coefficients.cu.j2's, in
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
  Tile<WIDTH> d;
  multiply_and_fetch(gram, d, tile, fetch, NoOtherWork{});
  group_sync(gram.group);
  for_places<WIDTH>([&](Place p) { d[p] = __fmul_rn({{ "c.multipliers.unscaled(d[p], p)" if SPLIT else "d[p]" }}, factor); });
  mask_padding(d, tile.column, tile.length);

  const auto term = [](float logit, float top, float mean, float slope) {
    float u = logit - top;
    // Split matmuls add in an order that depends on the kernel and on which token is the row, so the forward's top logit
    // may come out a little different here. Where it has all of the attention, that difference would be the whole gradient.
    if (SPLIT && fabsf(u) <= 4e-6f * fabsf(top)) u = 0.0f;
    return slope * (__saturatef(fast_exp2(u)) * (u - mean));
  };
  const RowVector tops = c.tops.of_rows(), means = c.means.of_rows(), slopes = c.slopes.of_rows();
#pragma unroll
  for (int i = 0; i < WIDTH / 2; i += 4) {
    const Place upper(i);
    if (upper.across() == GRAM_ROWS && tile.corner) break;
    const float2 top = c.tops.column_pair(upper), mean = c.means.column_pair(upper), slope = c.slopes.column_pair(upper);
    for_rows([&](Place row) {
      const Place p(i + row.index);
      const float pair[2] = {term(d[p], tops[p], means[p], slopes[p]) + term(d[p], top.x, mean.x, slope.x),
                             term(d[p.next()], tops[p], means[p], slopes[p]) + term(d[p.next()], top.y, mean.y, slope.y)};
      use(p, pair);
    });
  }
}

// Stores a tile of the gradient: `value(place)`, or zero in a row of padding.
template <class Value>
__forceinline__ void store_gradient(T* matrix, const GramTile& tile, int tokens, int width, Value value) {
  const int column = tile.column + Place(0).column;
  const bool whole_pairs = tile.column + WIDTH <= width && width % 2 == 0 && uintptr_t(matrix) % (2 * sizeof(T)) == 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = tile.row + row_in_tile() + Place(2 * half).row;
    if (row >= tokens) continue;
    T* target = matrix + int64_t(row) * width + column;
    const auto pair = [&](int j) {
      const Place p(4 * j + 2 * half);
      const auto values = Vector<T, 2>::round({value(p), value(p.next())});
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
