{% include "lib/mma.cuh" %}
{% include "lib/reduce.cuh" %}
{% include "lib/swizzle.cuh" %}
{% include "lib/vector.cuh" %}
// Matrices in a warp's registers, 16 rows high, laid out as mma.sync and wgmma lay out their accumulators. The four
// warps of a warpgroup hold the 64 rows of a wgmma. All 32 lanes make each call together.
//
// Code names an element by its Place, and never by its lane:
//
//   Tile<64> scores = ...;
//   RowVector sums{};
//   for_places<64>([&](Place p) { sums[p] += scores[p] * weights[p.column]; });

// One of the elements that this thread holds. `index` counts them, and must be known at compile time.
struct Place {
  int index, row, column;

  __forceinline__ explicit Place(int index)
      : index(index), row(threadIdx.x % 32 / 4 + index / 2 % 2 * 8), column(threadIdx.x % 4 * 2 + index % 2 + index / 4 * 8) {}
  __forceinline__ Place next() const { return Place(index + 1); }  // from an even column, the one to its right

  // How far it lies from Place(0). These are constants, and the same in every lane.
  __forceinline__ int down() const { return index / 2 % 2 * 8; }
  __forceinline__ int across() const { return index % 2 + index / 4 * 8; }
};

// Calls visit(place) for this thread's elements of a tile. With RUN = 2, only for those in even columns.
template <int COLUMNS, int RUN = 1, class Visit> __forceinline__ void for_places(Visit visit) {
#pragma unroll
  for (int i = 0; i < COLUMNS / 2; i += RUN) visit(Place(i));
}

// Calls visit(place) for one element in each of this thread's two rows.
template <class Visit> __forceinline__ void for_rows(Visit visit) { visit(Place(0)), visit(Place(2)); }

// A float for each row. The four lanes that share a row each have a copy, or a share of a sum.
struct RowVector {
  float values[2];

  __forceinline__ float& operator[](Place p) { return values[p.index / 2 % 2]; }
  __forceinline__ float operator[](Place p) const { return values[p.index / 2 % 2]; }

  template <class Make> static __forceinline__ RowVector of(Make make) { return {make(Place(0)), make(Place(2))}; }
  static __forceinline__ RowVector load(const float* source) { return of([&](Place p) { return source[p.row]; }); }

  // Adds up the lanes' shares, and gives each lane the totals.
  __forceinline__ RowVector summed() const { return {warp_sum<4>(values[0]), warp_sum<4>(values[1])}; }

  __forceinline__ void store(float* target) const {
    if (threadIdx.x % 4 == 0) for_rows([&](Place p) { target[p.row] = (*this)[p]; });
  }
};

// A float for each column. The eight lanes that share a column each have a copy, or a share of a sum.
template <int COLUMNS> struct ColumnVector {
  float values[COLUMNS / 4];

  __forceinline__ float& operator[](Place p) { return values[p.index / 4 * 2 + p.index % 2]; }
  __forceinline__ float operator[](Place p) const { return values[p.index / 4 * 2 + p.index % 2]; }

  template <class Make> static __forceinline__ ColumnVector of(Make make) {
    ColumnVector vector;
    for_places<COLUMNS, 4>([&](Place p) { vector[p] = make(p), vector[p.next()] = make(p.next()); });
    return vector;
  }

  // `source` is aligned to 8 bytes.
  static __forceinline__ ColumnVector load(const float* source) {
    ColumnVector vector;
    for_places<COLUMNS, 4>([&](Place p) {
      const float2 pair = *reinterpret_cast<const float2*>(source + p.column);
      vector[p] = pair.x, vector[p.next()] = pair.y;
    });
    return vector;
  }

  // Adds up the lanes' shares, and writes the COLUMNS totals.
  __forceinline__ void store_sums(float* target) const {
    static_assert((COLUMNS & (COLUMNS - 1)) == 0, "store_sums needs a power of two of columns");
    fold<COLUMNS / 4, 16>(*this, 0, target + threadIdx.x % 4 * 2);
  }

 private:
  // A lane has COUNT of its columns left, from `first` on. It keeps half, and gives the others to the lane DISTANCE away.
  template <int COUNT, int DISTANCE> static __forceinline__ void fold(ColumnVector sums, uint32_t first, float* target) {
    const bool upper = threadIdx.x & DISTANCE;
    if constexpr (DISTANCE < 4) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) target[(first + i) / 2 * 8 + (first + i) % 2] = sums.values[i];
    } else if constexpr (COUNT == 1) {
      sums.values[0] += __shfl_xor_sync(~0u, sums.values[0], DISTANCE);
      if (!upper) fold<1, 2>(sums, first, target);
    } else {
#pragma unroll
      for (int i = 0; i < COUNT / 2; ++i) {
        const float low = sums.values[i], high = sums.values[COUNT / 2 + i];
        sums.values[i] = (upper ? high : low) + __shfl_xor_sync(~0u, upper ? low : high, DISTANCE);
      }
      fold<COUNT / 2, DISTANCE / 2>(sums, first + (upper ? COUNT / 2 : 0), target);
    }
  }
};

// 16 x COLUMNS floats: an accumulator. COLUMNS is a multiple of 16.
template <int COLUMNS> struct Tile {
  static_assert(COLUMNS % 16 == 0, "a Tile's columns come in blocks of 16");
  float values[COLUMNS / 2];

  __forceinline__ float& operator[](Place p) { return values[p.index]; }
  __forceinline__ float operator[](Place p) const { return values[p.index]; }

  template <class Make> static __forceinline__ Tile of(Make make) {
    Tile tile;
    for_places<COLUMNS>([&](Place p) { tile[p] = make(p); });
    return tile;
  }

  // The COUNT columns from `first` on, as a tile in the same registers. `first` is a constant multiple of 16.
  template <int COUNT> __forceinline__ Tile<COUNT>& columns(int first) { return reinterpret_cast<Tile<COUNT>&>(values[first / 2]); }
  template <int COUNT> __forceinline__ const Tile<COUNT>& columns(int first) const {
    return reinterpret_cast<const Tile<COUNT>&>(values[first / 2]);
  }

  __forceinline__ void scale(float factor) { for_places<COLUMNS>([&](Place p) { (*this)[p] *= factor; }); }
  __forceinline__ void scale(const RowVector& factors) { for_places<COLUMNS>([&](Place p) { (*this)[p] *= factors[p]; }); }
  __forceinline__ void scale(const ColumnVector<COLUMNS>& factors) { for_places<COLUMNS>([&](Place p) { (*this)[p] *= factors[p]; }); }

  // Causal masks, as NumPy's tril and triu: what lies above, or below, the diagonal column = row + offset becomes zero.
  __forceinline__ void keep_lower(int offset = 0) {
    for_places<COLUMNS>([&](Place p) { if (p.column - p.row > offset) (*this)[p] = 0.0f; });
  }
  __forceinline__ void keep_upper(int offset = 0) {
    for_places<COLUMNS>([&](Place p) { if (p.column - p.row < offset) (*this)[p] = 0.0f; });
  }
};

// The part of a SwizzledTile or PaddedTile that starts at a row and a column, which are multiples of 16. In a
// transposed view, they are still the row and column as stored.
template <class Stored, bool TRANSPOSED = false> struct TileView {
  Stored& tile;
  uint32_t row, column;

  __forceinline__ TileView<Stored, !TRANSPOSED> transposed() const { return {tile, row, column}; }

  // The view that starts so many of this view's rows down, and columns across.
  __forceinline__ TileView moved(uint32_t down, uint32_t across) const {
    return {tile, row + (TRANSPOSED ? across : down), column + (TRANSPOSED ? down : across)};
  }
  __forceinline__ auto* at(uint32_t down, uint32_t across) const {
    return tile.at(TRANSPOSED ? across : down, column + (TRANSPOSED ? down : across)) + row * Stored::PITCH;
  }

  // What this lane passes to ldmatrix or stmatrix for the view's first 16 x 16 elements.
  __forceinline__ auto* lane_row() const {
    const uint32_t lane = threadIdx.x % 32;
    return TRANSPOSED ? at(lane / 8 % 2 * 8, lane % 8 + lane / 16 * 8) : at(lane % 16, lane / 16 * 8);
  }
};

template <class Stored> __forceinline__ TileView<Stored> tile_view(Stored& tile, uint32_t row = 0, uint32_t column = 0) {
  return {tile, row, column};
}

// 16 x COLUMNS elements of f16, bf16 or f32, packed as tensor cores take a left operand from registers.
template <class Element, int COLUMNS> struct Operand {
  static_assert(COLUMNS % 16 == 0, "an Operand's columns come in blocks of 16");
  Vector<Element, 8> blocks[COLUMNS / 16];

  __forceinline__ float operator[](Place p) const { return blocks[p.index / 8][p.index % 8]; }

  // Rounds make(place), for each place.
  template <class Make> static __forceinline__ Operand of(Make make) {
    Operand operand;
#pragma unroll
    for (int block = 0; block < COLUMNS / 16; ++block) {
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = make(Place(8 * block + i));
      operand.blocks[block] = Vector<Element, 8>::round(values);
    }
    return operand;
  }
  static __forceinline__ Operand round(const Tile<COLUMNS>& tile) { return of([&](Place p) { return tile[p]; }); }

  template <class Stored, bool TRANSPOSED> static __forceinline__ Operand load(TileView<Stored, TRANSPOSED> source) {
    static_assert(is_same<typename Stored::Value, Element>, "an Operand loads from a tile of its own type");
    Operand operand;
#pragma unroll
    for (int block = 0; block < COLUMNS / 16; ++block) {
      auto& words = operand.blocks[block].words;
      const auto part = source.moved(0, 16 * block);
      if constexpr (sizeof(Element) == 2 && TRANSPOSED) ldmatrix_trans(words, part.lane_row());
      else if constexpr (sizeof(Element) == 2) ldmatrix(words, part.lane_row());
      else for_places<16, 2>([&](Place p) {
        const float2 pair = TRANSPOSED ? make_float2(*part.at(p.row, p.column), *part.at(p.row, p.column + 1))
                                       : *reinterpret_cast<const float2*>(part.at(p.row, p.column));
        words[p.index] = __float_as_uint(pair.x), words[p.index + 1] = __float_as_uint(pair.y);
      });
    }
    return operand;
  }

  template <class Stored, bool TRANSPOSED> __forceinline__ void store(TileView<Stored, TRANSPOSED> target) const {
    static_assert(is_same<typename Stored::Value, Element>, "an Operand stores to a tile of its own type");
#pragma unroll
    for (int block = 0; block < COLUMNS / 16; ++block) {
      const auto part = target.moved(0, 16 * block);
      if constexpr (sizeof(Element) == 2 && TRANSPOSED) stmatrix_trans(part.lane_row(), blocks[block].words);
      else if constexpr (sizeof(Element) == 2) stmatrix(part.lane_row(), blocks[block].words);
      else for_places<16>([&](Place p) { *part.at(p.row, p.column) = blocks[block][p.index]; });
    }
  }
};
