{% include "lib/tile.cuh" %}
// Matmuls on register tiles with mma.sync, for sm_75 and later. WarpgroupMma (tile_wgmma.cuh) has the same members, so
// one kernel can be written for both. Here a matmul has finished when start() returns.
struct WarpMma {
  static constexpr int ROWS = 16;  // the rows that are multiplied together

  // sum = a b, plus sum if `accumulate`. `b` is a view of DEPTH x COLUMNS elements in shared memory.
  template <int COLUMNS, class Element, int DEPTH, class Stored, bool TRANSPOSED>
  static __forceinline__ void start(Tile<COLUMNS>& sum, const Operand<Element, DEPTH>& a, TileView<Stored, TRANSPOSED> b,
                                    bool accumulate = true) {
    if (!accumulate) sum = {};
#pragma unroll
    for (int k = 0; k < DEPTH; k += 16) {
#pragma unroll
      for (int n = 0; n < COLUMNS; n += 16)
        add_product(sum.template columns<16>(n), Operand<Element, 16>{a.blocks[k / 16]}, load_right(b.moved(k, n)));
    }
  }

  // The same with `a` in shared memory too: a view of the warp's 16 rows.
  template <int DEPTH, int COLUMNS, class Left, class Stored, bool TRANSPOSED>
  static __forceinline__ void start(Tile<COLUMNS>& sum, TileView<Left> a, TileView<Stored, TRANSPOSED> b, bool accumulate = true) {
    // Unrolled, f32 takes seconds to compile. Beyond four steps, the loads that run ahead make large kernels spill.
    constexpr int UNROLL = sizeof(typename Left::Value) == 4 ? 1 : DEPTH > 64 ? 4 : DEPTH / 16;
    if (!accumulate) sum = {};
#pragma unroll UNROLL
    for (int k = 0; k < DEPTH; k += 16) start(sum, Operand<typename Left::Value, 16>::load(a.moved(0, k)), b.moved(k, 0));
  }

  template <int PENDING = 0, class... Tiles> static __forceinline__ void wait(Tiles&...) {}
  static __forceinline__ void fence_shared() {}
  static __forceinline__ void sync() { __syncwarp(); }

  // The transpose of a view's first 16 x 16 elements, as add_product's `b`. mma.sync takes the words of `b` in pairs of
  // neighbouring registers, and Operand::load would leave them in an order that costs four moves.
  template <class Stored, bool TRANSPOSED> static __forceinline__ auto load_right(TileView<Stored, TRANSPOSED> view) {
    using Block = Operand<typename Stored::Value, 16>;
    if constexpr (sizeof(typename Stored::Value) == 4) {
      return Block::load(view.transposed());
    } else {
      uint32_t words[4];
      if constexpr (TRANSPOSED) ldmatrix(words, view.lane_row());
      else ldmatrix_trans(words, view.lane_row());
      Block block;
#pragma unroll
      for (int i = 0; i < 4; ++i) block.blocks[0].words[i] = words[i % 2 * 2 + i / 2];
      return block;
    }
  }

  // sum += a b^T, all in registers.
  template <class Element>
  static __forceinline__ void add_product(Tile<16>& sum, const Operand<Element, 16>& a, const Operand<Element, 16>& b) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto& d = reinterpret_cast<float(&)[4]>(sum.values[4 * half]);
      if constexpr (sizeof(Element) == 4) add_f32_product(d, a.blocks[0], b.blocks[0], half);
      else mma_m16n8k16<Element>(d, a.blocks[0].words, b.blocks[0].words[half], b.blocks[0].words[half + 2]);
    }
  }

 private:
  // Three tf32 matmuls of high and low parts keep f32's accuracy. Tensor cores truncate their sums, so long sums stay
  // outside them.
  static __forceinline__ void add_f32_product(float (&d)[4], const Vector<float, 8>& a, const Vector<float, 8>& b, int half) {
    float product[4] = {};
#pragma unroll
    for (int k = 0; k < 8; k += 4) {
      const float values[6] = {a[k], a[k + 2], a[k + 1], a[k + 3], b[k + 2 * half], b[k + 2 * half + 1]};
      uint32_t high[6], low[6];
#pragma unroll
      for (int i = 0; i < 6; ++i) {
        high[i] = (__float_as_uint(values[i]) + 0x1000u) & 0xffffe000u;  // a NaN survives in the low part
        low[i] = __float_as_uint(values[i] - __uint_as_float(high[i]));
      }
      mma_m16n8k8_tf32(product, {low[0], low[1], low[2], low[3]}, high[4], high[5]);
      mma_m16n8k8_tf32(product, {high[0], high[1], high[2], high[3]}, low[4], low[5]);
      mma_m16n8k8_tf32(product, {high[0], high[1], high[2], high[3]}, high[4], high[5]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) d[i] += product[i];
  }
};
