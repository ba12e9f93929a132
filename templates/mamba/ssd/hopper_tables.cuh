{% include "mamba/ssd/chunk.cuh" %}
// The scalars of one slice in one chunk, which the Hopper kernel's producer works out from dt.

constexpr int CHUNK = 64;

// One float for each token of a chunk, ordered so that one load gives a thread its four columns of every 16.
struct alignas(16) TokenRow {
  float values[CHUNK];

  static __forceinline__ int place(int token) { return token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2; }
  __forceinline__ float operator[](int token) const { return values[place(token)]; }
  __forceinline__ void set_pair(int token, float first, float second) {
    *reinterpret_cast<float2*>(values + place(token)) = make_float2(first, second);
  }

  // The 16 tokens from `first` on, as a tile's columns or rows.
  __forceinline__ ColumnVector<16> columns(int first) const {
    const auto four = Vector<float, 4>::load(values + first + threadIdx.x % 4 * 4);
    return {four[0], four[1], four[2], four[3]};
  }
  __forceinline__ RowVector rows(int first) const {
    const float* own = values + place(Place(0).row) + first;
    return {own[0], own[place(8)]};
  }
};

// What masking the scores needs. `reach` is the step, decayed to the last token of its block of 16.
struct MaskTable { TokenRow cumulative, step, reach; };

// What the consumers need. Two tokens' weights are kept as a packed pair of T and a packed pair of what that rounding left
// out. Then two packed instructions weigh two inputs, with in effect one rounding.
struct ScanTable {
  TokenRow carry, weight;

  __forceinline__ void set_weights(int token, float first, float second) {
    const uint32_t high = pack2<T>(first, second);
    const float2 rounded = unpack2<T>(high);
    weight.set_pair(token, __uint_as_float(high), __uint_as_float(pack2<T>(first - rounded.x, second - rounded.y)));
  }

  // x^T * weight.
  __forceinline__ Operand<T, CHUNK> weigh(const Operand<T, CHUNK>& x) const {
    Operand<T, CHUNK> weighted;
#pragma unroll
    for (int block = 0; block < CHUNK / 16; ++block) {
      const auto halves = weight.columns(16 * block);
      for_places<16, 2>([&](Place p) {
        const uint32_t pair = x.blocks[block].words[p.index / 2];
        weighted.blocks[block].words[p.index / 2] = fma2<T>(pair, __float_as_uint(halves[p]), mul2<T>(pair, __float_as_uint(halves[p.next()])));
      });
    }
    return weighted;
  }
};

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

// One warp fills a slice's tables. Each lane has two neighbouring tokens, `even` and `odd`.
__forceinline__ void fill_tables(MaskTable& mask, ScanTable& scan, StepAndDecay even, StepAndDecay odd) {
  const int lane = threadIdx.x % 32, token = 2 * lane;
  const TwoParts second(odd.log_decay), sum = (TwoParts(even.log_decay) + second).prefix_sum();
  const float to_even = (sum.coarse - second.coarse) + (sum.fine - second.fine), to_odd = sum.coarse + sum.fine;
  const float last = __shfl_sync(~0u, to_odd, 31), block_last = __shfl_sync(~0u, to_odd, lane | 7);
  scan.set_weights(token, fast_exp2(last - to_even) * even.step, fast_exp2(last - to_odd) * odd.step);
  scan.carry.set_pair(token, decay_exp2(to_even), decay_exp2(to_odd));
  if constexpr (OUTPUT) {
    mask.cumulative.set_pair(token, to_even, to_odd);
    mask.step.set_pair(token, even.step, odd.step);
    mask.reach.set_pair(token, fast_exp2(block_last - to_even) * even.step, fast_exp2(block_last - to_odd) * odd.step);
  }
}
