{% include "lib/mbarrier.cuh" %}
{% include "lib/tile.cuh" %}
{% include "lib/wgmma.cuh" %}
// Matmuls on register tiles with wgmma (sm_90a), in f16 or bf16. The four warps of a warpgroup make each call together.
// Ask wgmma_widths() (wgmma.cuh.j2) for the width of each accumulator.
struct WarpgroupMma {
  static constexpr int ROWS = 64;  // the rows that are multiplied together

  // Starts sum = a b, plus sum if `accumulate`. `b` is a view of DEPTH x COLUMNS elements of a SwizzledTile.
  template <int COLUMNS, class Element, int DEPTH, class Stored, bool TRANSPOSED>
  static __forceinline__ void start(Tile<COLUMNS>& sum, const Operand<Element, DEPTH>& a, TileView<Stored, TRANSPOSED> b,
                                    bool accumulate = true) {
    Operand<Element, DEPTH> left = a;
    pin(left);
    if (accumulate) pin(sum);
    const auto right = describe(b);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < DEPTH; k += 16) wgmma(sum.values, left.blocks[k / 16].words, right(k), accumulate || k > 0);
    wgmma_commit();
  }

  // The same with `a` in shared memory too: a view of the warp's 16 rows, within a warpgroup's aligned 64.
  template <int DEPTH, int COLUMNS, class Left, class Stored, bool TRANSPOSED>
  static __forceinline__ void start(Tile<COLUMNS>& sum, TileView<Left> a, TileView<Stored, TRANSPOSED> b, bool accumulate = true) {
    if (accumulate) pin(sum);
    const auto left = describe(tile_view(a.tile, a.row / ROWS * ROWS, a.column).transposed());
    const auto right = describe(b);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < DEPTH; k += 16) wgmma(sum.values, left(k), right(k), accumulate || k > 0);
    wgmma_commit();
  }

  // Waits for all matmuls but the latest PENDING. Pass the accumulators that are then finished and about to be used.
  template <int PENDING = 0, class... Tiles> static __forceinline__ void wait(Tiles&... tiles) {
    wgmma_wait<PENDING>();
    (pin(tiles), ...);
  }

  // Each thread that wrote an operand to shared memory calls it, before the barrier that hands the operand over.
  static __forceinline__ void fence_shared() { fence_proxy_async(); }

  // A barrier among the warps that multiply together. It takes named barrier 15 - (the warpgroup's index).
  static __forceinline__ void sync() { named_barrier_sync(15 - threadIdx.x / 128, 128); }

  template <int COLUMNS> static __forceinline__ void pin(Tile<COLUMNS>& tile) { pin_registers(tile.values); }
  template <class Element, int COLUMNS> static __forceinline__ void pin(Operand<Element, COLUMNS>& operand) {
#pragma unroll
    for (auto& block : operand.blocks) pin_registers(block.words);
  }

 private:
  // A function from k to the descriptor of the view's rows k to k + 15. All are offsets from the first, which is hidden
  // from the compiler: it would otherwise shift and mask an address for each.
  template <class Stored, bool TRANSPOSED> static __forceinline__ auto describe(TileView<Stored, TRANSPOSED> view) {
    const auto at = [=](uint32_t k) {
      if constexpr (TRANSPOSED) return k_major(view.tile, view.row, view.column + k);
      else return mn_major(view.tile, view.row + k, view.column);
    };
    uint32_t first = at(0).bits;
    asm volatile("" : "+r"(first));
    return [=](uint32_t k) {
      const uint32_t offset = TRANSPOSED ? Stored::offset(0, view.column + k) - Stored::offset(0, view.column) : Stored::offset(k, 0);
      return decltype(at(0)){at(0).bits >> 32 << 32 | first + offset / 16};
    };
  }
};
