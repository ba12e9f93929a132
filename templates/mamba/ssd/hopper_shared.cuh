{% include "lib/mma.cuh" %}
{% include "lib/reduce.cuh" %}
{% include "lib/tma.cuh" %}
{% include "lib/wgmma.cuh" %}
{% include "mamba/ssd/chunk.cuh" %}
// What the warpgroups of the Hopper kernel hand to each other.

constexpr int CHUNK = 64;
using StateTile = SwizzledTile<T, CHUNK, WIDTH>;
using SquareTile = SwizzledTile<T, CHUNK, 64>;

struct Stage {
  StateTile b{{ ", c" if OUTPUT else "" }};
  SquareTile x[BLOCK_HEADS]{{ ", z[BLOCK_HEADS]" if OUTPUT and has_z else "" }};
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

// What the producer needs to make masked scores. `reach` is the step, decayed to the last token of its block of 16.
struct MaskTable { TokenRow cumulative, step, reach; };
struct ScanTable { TokenRow carry, weight; };

// A table is a long chain of shuffles. So each slice has a warp for it, and a lone slice makes four chunks' at once.
constexpr int TABLES_AT_ONCE = BLOCK_HEADS == 1 ? 4 : 1, MASK_TABLES = 2 * TABLES_AT_ONCE, SCAN_TABLES = BLOCK_HEADS == 1 ? 8 : SLOTS + 1;

// Chunk c has stage c % STAGES for what TMA moves, and slot c % SLOTS for its masked scores. y replaces x in its tile.
struct Shared {
  Stage stages[STAGES];
{% if OUTPUT %}
  SquareTile masked[SLOTS][BLOCK_HEADS];
{% endif %}
  MaskTable mask_tables[MASK_TABLES][BLOCK_HEADS];
  ScanTable scan_tables[SCAN_TABLES][BLOCK_HEADS];
  Mbarrier loaded[STAGES], slices_loaded[STAGES];  // B and C, which the producer needs; x and z, which are needed later
  Mbarrier ready[SLOTS], finished[SLOTS];  // every thread arrives: compute-sanitizer lets no lane speak for its warp
  uint32_t ticket;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && SLOTS <= STAGES);

// Two tokens' weights are kept as a packed pair of T and a packed pair of what that rounding left out. Then two packed
// instructions weigh two inputs, with in effect one rounding.
__forceinline__ float2 split_weights(float first, float second) {
  const uint32_t high = pack2<T>(first, second);
  const float2 rounded = unpack2<T>(high);
  return make_float2(__uint_as_float(high), __uint_as_float(pack2<T>(first - rounded.x, second - rounded.y)));
}

using Operand = uint32_t[4][4];  // a warp's 16 channels of a chunk, as wgmma takes them from registers

__forceinline__ void weigh(Operand& weighted, const Operand& inputs, const TokenRow& weights) {
#pragma unroll
  for (int block = 0; block < 4; ++block) {
    const auto halves = weights.columns(block);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t product;
      asm("mul.rn.{{ T }}x2 %0, %1, %2;" : "=r"(product) : "r"(inputs[block][i]), "r"(__float_as_uint(halves[2 * i + 1])));
      asm("fma.rn.{{ T }}x2 %0, %1, %2, %0;" : "+r"(product) : "r"(inputs[block][i]), "r"(__float_as_uint(halves[2 * i])));
      weighted[block][i] = product;
    }
  }
}

// A log decay as a multiple of 2^-10 and a small multiple of 2^-29, so that a chunk's sums of each are exact, and
// rounded sums never rise and lift a decay above 1. Sums in f64 would do too, but they wait for the tensor cores.
struct TwoParts {
  float coarse, fine;

  static __forceinline__ float round_to(float x, float step) { return __fsub_rn(__fadd_rn(x, 0x1.8p23f * step), 0x1.8p23f * step); }
  __forceinline__ explicit TwoParts(float x) : coarse(round_to(x, 0x1p-10f)), fine(round_to(x - coarse, 0x1p-29f)) {}
  __forceinline__ TwoParts(float coarse, float fine) : coarse(coarse), fine(fine) {}
  __forceinline__ TwoParts operator+(TwoParts other) const { return {coarse + other.coarse, fine + other.fine}; }
  __forceinline__ TwoParts prefix_sum() const { return {warp_prefix_sum(coarse), warp_prefix_sum(fine)}; }
};

// One warp fills a slice's tables, two tokens to a lane. The chunk has `tokens` tokens.
__forceinline__ void fill_tables(MaskTable& masked, ScanTable& scan, float2 steps, int tokens, float rate) {
  const int lane = threadIdx.x % 32, token = 2 * lane;
  const float step0 = token < tokens ? steps.x : 0.0f, step1 = token + 1 < tokens ? steps.y : 0.0f;
  const float change0 = token < tokens ? log_decay(steps.x, rate) : 0.0f;
  const float change1 = token + 1 < tokens ? log_decay(steps.y, rate) : 0.0f;
  const TwoParts second(change1), sum = (TwoParts(change0) + second).prefix_sum();
  const float cumulative0 = (sum.coarse - second.coarse) + (sum.fine - second.fine), cumulative1 = sum.coarse + sum.fine;
  const float last = __shfl_sync(~0u, cumulative1, 31), block_last = __shfl_sync(~0u, cumulative1, lane | 7);
  const float2 weights = split_weights(fast_exp2(last - cumulative0) * step0, fast_exp2(last - cumulative1) * step1);
  scan.weight.set_pair(token, weights.x, weights.y);
  scan.carry.set_pair(token, decay_exp2(cumulative0), decay_exp2(cumulative1));
  if constexpr (OUTPUT) {
    masked.cumulative.set_pair(token, cumulative0, cumulative1);
    masked.step.set_pair(token, step0, step1);
    masked.reach.set_pair(token, fast_exp2(block_last - cumulative0) * step0, fast_exp2(block_last - cumulative1) * step1);
  }
}

// The same place `block` blocks of 16 columns to the right of a square tile's first. It keeps no address in a register.
__forceinline__ T* block_beside(T* place, int block) {
  return static_cast<T*>(__cvta_shared_to_generic(shared_address(place) ^ 32 * block));
}

// A warp turns its 16 rows of C B^T into rows of masked scores. Blocks above the diagonal stay zero throughout, and in those
// below it a decay is a row's factor times a column's.
template <int WARP> __forceinline__ void fill_masked(SquareTile& masked, const float (&scores)[32], const MaskTable& table) {
  const int lane = threadIdx.x % 32;
  const float* own_cumulatives = table.cumulative.values + TokenRow::place(lane / 4) + 16 * WARP;
  const float row_cumulatives[2] = {own_cumulatives[0], own_cumulatives[TokenRow::place(8)]};
  Vector<T, 8> blocks[WARP + 1];
  float values[8];
  const auto cumulatives = table.cumulative.columns(WARP), steps = table.step.columns(WARP);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float value = scores[8 * WARP + i] * steps[i] * fast_exp2(row_cumulatives[i / 2 % 2] - cumulatives[i]);
    values[i] = i / 2 == 1 || (i / 2 != 2 && fragment_column(i % 2) <= fragment_row(0)) ? value : 0.0f;
  }
  blocks[WARP] = Vector<T, 8>::round(values);
#pragma unroll
  for (int block = 0; block < WARP; ++block) {
    const float last = table.cumulative[16 * block + 15];
    const float rows[2] = {fast_exp2(row_cumulatives[0] - last), fast_exp2(row_cumulatives[1] - last)};
    const auto reaches = table.reach.columns(block);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = scores[8 * block + i] * reaches[i] * rows[i / 2 % 2];
    blocks[block] = Vector<T, 8>::round(values);
  }
#pragma unroll
  for (int block = 0; block <= WARP; ++block)
    stmatrix(block_beside(masked.at(lane % 16, lane / 16 * 8), block) + 16 * WARP * 64, blocks[block].words);
}

// A warpgroup zeroes a tile from row `first` on.
template <class Tile> __forceinline__ void clear_rows(Tile& tile, int first) {
#pragma unroll 1
  for (int piece = first * 8 + threadIdx.x % 128; piece < CHUNK * 8; piece += 128) {
#pragma unroll
    for (int panel = 0; panel < tile.PANELS; ++panel) reinterpret_cast<uint4*>(tile.panels[panel])[piece] = uint4{};
  }
}
