{% include "lib/mma.cuh" %}
{% include "lib/tma.cuh" %}
{% include "lib/wgmma.cuh" %}
{% include "ssd/chunk.cuh" %}
// What the warpgroups of the Hopper kernel hand to each other.

constexpr int CHUNK = 64;
using StateTile = SwizzledTile<T, CHUNK, WIDTH>;
using SquareTile = SwizzledTile<T, CHUNK, 64>;

struct Stage {
  StateTile b{{ ", c" if OUTPUT else "" }};
  SquareTile x[TEAM]{{ ", z[TEAM]" if OUTPUT and has_z else "" }};
};

// One float for each token of a chunk, ordered so that one load gives a thread its four columns of every 16.
struct alignas(16) TokenRow {
  float values[CHUNK];

  static __forceinline__ int place(int token) { return token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2; }
  __forceinline__ float operator[](int token) const { return values[place(token)]; }
  __forceinline__ void set_pair(int token, float first, float second) {
    *reinterpret_cast<float2*>(values + place(token)) = make_float2(first, second);
  }

  struct Columns {
    Vector<float, 4> four;
    __forceinline__ float operator[](int i) const { return four[i / 4 * 2 + i % 2]; }  // i as for fragment_column
  };
  __forceinline__ Columns columns(int block) const { return {Vector<float, 4>::load(values + block * 16 + threadIdx.x % 4 * 4)}; }
};

struct Table { TokenRow level, step, carry, weight; };

// Chunk c has stage c % STAGES for what TMA loads, and slot c % SLOTS for what the mixer makes.
struct Shared {
  Stage stages[STAGES];
{% if OUTPUT %}
  SquareTile mix[SLOTS][TEAM];
{% endif %}
  Table tables[SLOTS][TEAM];
  Mbarrier loaded[STAGES], mixed[SLOTS][TEAM], finished[SLOTS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && SLOTS <= STAGES);

// Two tokens' weights are kept as a packed pair of T and a packed pair of what that rounding left out. Then two packed
// instructions weigh two inputs, with in effect one rounding.
__forceinline__ float2 split_weights(float first, float second) {
  const uint32_t high = pack2<T>(first, second);
  const float2 rounded = unpack2<T>(high);
  return make_float2(__uint_as_float(high), __uint_as_float(pack2<T>(first - rounded.x, second - rounded.y)));
}

__forceinline__ uint32_t weigh(uint32_t inputs, float high, float low) {
  uint32_t product;
  asm("mul.rn.{{ T }}x2 %0, %1, %2;" : "=r"(product) : "r"(inputs), "r"(__float_as_uint(low)));
  asm("fma.rn.{{ T }}x2 %0, %1, %2, %0;" : "+r"(product) : "r"(inputs), "r"(__float_as_uint(high)));
  return product;
}

// One warp fills a table, two tokens to a lane. `biased` is dt + dt_bias, and the chunk has `tokens` tokens.
template <bool SOFTPLUS>
__forceinline__ void fill_table(Table& table, float2 biased, int tokens, float rate, Tuple<float, 2> limit) {
  const int token = threadIdx.x % 32 * 2;
  const float step0 = token < tokens ? step_size<SOFTPLUS>(biased.x, limit[0], limit[1]) : 0.0f;
  const float step1 = token + 1 < tokens ? step_size<SOFTPLUS>(biased.y, limit[0], limit[1]) : 0.0f;
  const double change0 = token < tokens ? level_change(step0, rate) : 0.0f;
  const double change1 = token + 1 < tokens ? level_change(step1, rate) : 0.0f;
  const double sum = running_sum<32>(change0 + change1);
  const float level0 = sum - change1, level1 = sum, last = __shfl_sync(~0u, level1, 31);
  table.level.set_pair(token, level0, level1);
  table.step.set_pair(token, step0, step1);
  table.carry.set_pair(token, decay_exp2(level0), decay_exp2(level1));
  const float2 weights = split_weights(fast_exp2(last - level0) * step0, fast_exp2(last - level1) * step1);
  table.weight.set_pair(token, weights.x, weights.y);
}

// Warp w turns its 16 rows of C B^T into rows of `mix`. Blocks above the diagonal stay zero throughout.
__forceinline__ void fill_mix(SquareTile& mix, const float (&scores)[32], const Table& table, int warp) {
  const int lane = threadIdx.x % 32;
  const float row_levels[2] = {table.level[16 * warp + fragment_row(0)], table.level[16 * warp + fragment_row(2)]};
#pragma unroll
  for (int block = 0; block < 4; ++block) {
    if (block > warp) break;
    const auto levels = table.level.columns(block), steps = table.step.columns(block);
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float value = scores[8 * block + i] * steps[i] * fast_exp2(row_levels[i / 2 % 2] - levels[i]);
      values[i] = block < warp || fragment_column(i) <= fragment_row(i) ? value : 0.0f;
    }
    stmatrix(mix.at(16 * warp + lane % 16, 16 * block + lane / 16 * 8), Vector<T, 8>::round(values).words);
  }
}

// A warpgroup zeroes a tile from row `first` on.
template <class Tile> __forceinline__ void clear_rows(Tile& tile, int first) {
#pragma unroll 1
  for (int piece = first * 8 + threadIdx.x % 128; piece < CHUNK * 8; piece += 128) {
#pragma unroll
    for (int panel = 0; panel < tile.PANELS; ++panel) reinterpret_cast<uint4*>(tile.panels[panel])[piece] = uint4{};
  }
}

__forceinline__ void arrive_warp(Mbarrier& barrier) {
  __syncwarp();
  if (elect_one()) barrier.arrive();
}
