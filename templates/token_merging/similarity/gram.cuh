{% include "lib/lengths.cuh" %}
{% include "lib/mbarrier.cuh" %}
{% include "lib/tile.cuh" %}
// Tiles of X Xᵀ on tensor cores, for a batch of matrices X with rows of 16-bit floats.
//
// A tile is GRAM_ROWS x WIDTH. Two groups of four warps take 64 rows each, and a warp holds its 16 rows as a Tile.
// Rows and columns beyond the matrix are zero. Schedulers skip tiles that are all padding.
//
//   Gram gram(operand, tokens, row_length);
//   gram.run(scheduler, NoPrologue{}, [&](const GramTile& tile) { Tile<WIDTH> d; gram.multiply(d, tile); ... });
//
// With SPLIT, X stands for f32 values: every 64 elements are the high f16 halves of 32 values, then their low halves.
// Three matmuls replace one. Tensor cores truncate as they add, so short runs of them are summed in ordinary f32.
//
// The template defines WIDTH, SPLIT, STAGES, T (the type of the values), WORKSPACE (the bytes of shared memory that
// each group wants for itself) and WGMMA, which picks one of the two implementations of Gram.
using GramElement = {{ "f16" if SPLIT else "T" }};
constexpr int GRAM_ROWS = 128, GROUP_ROWS = 64, GROUP_THREADS = 128, GRAM_STEP = 64;

// The first of this warp's rows, within the tile and within its group's share.
__forceinline__ int row_in_tile() { return threadIdx.x / 32 * 16; }
__forceinline__ int row_in_group() { return threadIdx.x / 32 % 4 * 16; }

// Gram also multiplies stages of other layouts and the same size. TRANSPOSED says that `columns` is [k][column].
struct GramStage {
  static constexpr bool TRANSPOSED = false;
  SwizzledTile<GramElement, GRAM_ROWS, GRAM_STEP> rows;
  SwizzledTile<GramElement, WIDTH, GRAM_STEP> columns;
};

struct GramTile {
  int matrix, row, column;
  int sweep;  // which of the sweeps along its rows it belongs to
  bool first, last;  // within that sweep
  bool corner;  // a square on the diagonal, narrower than WIDTH: the rest of d is zero
  int length;   // the matrix's tokens without its padding, whose rows and columns may hold anything

  __forceinline__ int width() const { return corner ? GRAM_ROWS : WIDTH; }
};

// The tiles that reach the diagonal or lie above it, dealt out to the blocks in turn. Each is a sweep of its own.
// They go row by row through bands of a few panels of columns, so that blocks running together share operands in L2.
// A panel twice as wide as a tile is tall ends in a corner. Those come last, two at a time, to keep turns alike.
struct TriangleScheduler {
  static constexpr bool WIDE = WIDTH > GRAM_ROWS;
  static constexpr uint32_t BAND = 8;
  uint32_t matrices, tokens, sequences;
  Lengths lengths;  // of each sequence; the matrices are one or more layers of them
  uint32_t layers = 1;  // 1 keeps the matrices in order; with all of them, a padded sequence's layers go together

  static __forceinline__ uint32_t tiles_before(uint32_t panel) { return WIDE ? panel * panel : panel * (panel + 1) / 2; }

  static __forceinline__ uint32_t panel_of(uint32_t index) {
    const uint32_t guess = uint32_t(__fsqrt_rn(WIDE ? index : 2 * index));
    return guess - (tiles_before(guess) > index);
  }

  static __forceinline__ uint32_t whole_tiles(uint32_t length) { return tiles_before((length + WIDTH - 1) / WIDTH); }
  static __forceinline__ uint32_t corners(uint32_t length) { return WIDE ? (length + GRAM_ROWS - 1) / WIDTH : 0; }
  static __forceinline__ uint32_t turns(uint32_t length) { return whole_tiles(length) + (corners(length) + 1) / 2; }

  // The first or the second tile of a matrix's turn number `place`.
  static __forceinline__ GramTile tile_at(int matrix, uint32_t length, uint32_t place, uint32_t second) {
    const uint32_t panels = (length + WIDTH - 1) / WIDTH, band = panel_of(place) / BAND * BAND, across = min(BAND, panels - band);
    const uint32_t index = place - tiles_before(band), top = WIDTH / GRAM_ROWS * band;
    const bool corner = WIDE && place >= whole_tiles(length);
    uint32_t row, panel;
    if (corner) {
      panel = 2 * (place - whole_tiles(length)) + second, row = 2 * panel + 1;
    } else if (index < top * across) {
      panel = band + index % across, row = index / across;
    } else {
      const uint32_t rest = index - top * across, within = panel_of(rest);
      panel = band + within, row = top + rest - tiles_before(within);
    }
    const int column = corner ? row * GRAM_ROWS : panel * WIDTH;
    return {matrix, int(row * GRAM_ROWS), column, int(panel), true, true, corner, int(length)};
  }

  template <class Visit> __forceinline__ void operator()(Visit visit) const {
    // Numbering only the real turns balances persistent blocks. It has each look at every length, which tiny ones don't repay.
    const uint32_t count = turns(tokens);
    const bool compact = PADDED && WGMMA && count >= 8;
    uint32_t first = 0, before = 0, second = 0;
    for (uint32_t item = blockIdx.x; item < matrices * count; item += second ? 0 : gridDim.x) {
      if (compact) {
        for (uint32_t own; item - before >= (own = layers * turns(lengths[first % sequences])); before += own)
          if (++first * layers == matrices) return;
      } else {
        first = item / count, before = first * count;
      }
      const uint32_t length = lengths[first % sequences], layer = compact && layers > 1 ? (item - before) / turns(length) : 0;
      const uint32_t place = item - before - layer * turns(length);
      if (PADDED && place >= turns(length)) continue;
      const GramTile tile = tile_at(first + layer * sequences, length, place, second);
      second = tile.corner && !second && tile.sweep + 1 < int(corners(length));
      visit(tile);
    }
  }
};

// Every tile. Each row of tiles is covered by `sweeps` sweeps, at most one a panel. A sweep stays in one block.
struct SquareScheduler {
  uint32_t matrices, tokens, sequences;
  Lengths lengths;
  uint32_t sweeps;

  template <class Visit> __forceinline__ void operator()(Visit visit) const {
    const uint32_t rows = (tokens + GRAM_ROWS - 1) / GRAM_ROWS, stride = sweeps * WIDTH;
    for (uint32_t item = blockIdx.x; item < matrices * rows * sweeps; item += gridDim.x) {
      const int sweep = item % sweeps, row = item / sweeps % rows * GRAM_ROWS, matrix = item / sweeps / rows;
      const uint32_t length = lengths[matrix % sequences];
      if (PADDED && row >= length) continue;
      for (uint32_t column = sweep * WIDTH; column < length; column += stride)
        visit(GramTile{matrix, row, int(column), sweep, column < stride, column + stride >= length, false, int(length)});
    }
  }
};

// A barrier for the four warps of one group.
__forceinline__ void group_sync(int group) { named_barrier_sync(1 + group, GROUP_THREADS); }

// A prologue produces the operand during the kernel. Spare warps call work(), and await(matrix) returns once that
// matrix may be read. Only WGMMA has spare warps.
struct NoPrologue {
  __forceinline__ void await(int) const {}
  __forceinline__ void work() const {}
};

struct NoOtherWork { __forceinline__ void operator()(int = 0) const {} };

{% include "token_merging/similarity/gram_wgmma.cuh" if WGMMA else "token_merging/similarity/gram_mma.cuh" %}
