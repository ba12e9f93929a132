{% include "lib/async_copy.cuh" %}
{% include "lib/tile.cuh" %}
// Moves tiles to and from a matrix in global memory. What lies outside the matrix is read as zero, and not written.

template <class Element> struct GlobalMatrix {
  Element* data;
  int64_t stride;  // the elements between rows
  int rows, columns;
  bool aligned;    // the address, the stride and `columns` are multiples of 16 bytes; otherwise elements move one by one

  __forceinline__ GlobalMatrix moved(int down, int across) const {
    return {data + down * stride + across, stride, rows - down, columns - across, aligned};
  }
  __forceinline__ bool holds(int row, int column) const { return row < rows && column < columns; }
  __forceinline__ Element* at(int row, int column) const { return data + row * stride + column; }
};

// THREADS threads, of which this is number `thread`, start to fill a tile in shared memory, as copy_async() does.
template <int THREADS, bool EVICT_FIRST = false, class Stored, class Element>
__forceinline__ void copy_tile_async(Stored& tile, GlobalMatrix<const Element> source, uint32_t thread) {
  constexpr int ROWS = Stored::ROW_COUNT, COLUMNS = Stored::COLUMN_COUNT, RUN = 16 / sizeof(Element), PER_ROW = COLUMNS / RUN;
  constexpr bool WHOLE_GROUPS = THREADS % (8 * PER_ROW) == 0;  // then a thread's copies differ only by a constant
  if (source.aligned) {
#pragma unroll
    for (uint32_t first = 0; first < ROWS * PER_ROW; first += THREADS) {
      const uint32_t skipped = WHOLE_GROUPS ? first / PER_ROW : 0, piece = WHOLE_GROUPS ? thread : first + thread;
      const int row = skipped + piece / PER_ROW, column = piece % PER_ROW * RUN;
      if (first + THREADS > ROWS * PER_ROW && row >= ROWS) continue;
      Element* const target = tile.at(piece / PER_ROW, column) + skipped * Stored::PITCH;
      if (EVICT_FIRST) copy_async_evict_first(target, source.at(row, column), source.holds(row, column));
      else copy_async<16>(target, source.at(row, column), source.holds(row, column));
    }
  } else {
#pragma unroll 1
    for (uint32_t i = thread; i < ROWS * COLUMNS; i += THREADS)
      *tile.at(i / COLUMNS, i % COLUMNS) = source.holds(i / COLUMNS, i % COLUMNS) ? *source.at(i / COLUMNS, i % COLUMNS) : Element(0.0f);
  }
}

// THREADS threads zero a SwizzledTile from row `first` on.
template <int THREADS, class Element, int ROWS, int COLUMNS, int SWIZZLE>
__forceinline__ void clear_rows(SwizzledTile<Element, ROWS, COLUMNS, SWIZZLE>& tile, int first, int thread) {
#pragma unroll 1
  for (int piece = first * (SWIZZLE / 16) + thread; piece < ROWS * SWIZZLE / 16; piece += THREADS) {
#pragma unroll
    for (int panel = 0; panel < tile.PANELS; ++panel) reinterpret_cast<uint4*>(tile.panels[panel])[piece] = uint4{};
  }
}

// A warp writes 16 x COLUMNS elements of shared memory to a matrix, or with `add` adds them to it.
template <int COLUMNS, class Stored, class Element>
__forceinline__ void store_rows(GlobalMatrix<Element> target, TileView<Stored> source, bool add = false) {
  constexpr int RUN = 16 / sizeof(Element), PER_ROW = COLUMNS / RUN, TURNS = PER_ROW / 2;
  using Run = Vector<Element, RUN>;
  if (!target.aligned) {
#pragma unroll 1
    for (uint32_t i = threadIdx.x % 32; i < 16 * COLUMNS; i += 32) {
      const int row = i / COLUMNS, column = i % COLUMNS;
      if (target.holds(row, column)) *target.at(row, column) = add ? Element(*target.at(row, column) + *source.at(row, column)) : *source.at(row, column);
    }
    return;
  }
  const auto for_runs = [&](auto visit) {
#pragma unroll
    for (uint32_t turn = 0; turn < TURNS; ++turn) visit(turn, (32 * turn + threadIdx.x % 32) / PER_ROW, (32 * turn + threadIdx.x % 32) % PER_ROW * RUN);
  };
  Run runs[TURNS], before[TURNS];
  for_runs([&](int turn, int row, int column) { runs[turn] = Run::load(source.at(row, column)); });
  if (add) {
    for_runs([&](int turn, int row, int column) { before[turn] = target.holds(row, column) ? Run::load(target.at(row, column)) : Run{}; });
    for_runs([&](int turn, int, int) {
      float sums[RUN];
#pragma unroll
      for (int i = 0; i < RUN; ++i) sums[i] = before[turn][i] + runs[turn][i];
      runs[turn] = Run::round(sums);
    });
  }
  for_runs([&](int turn, int row, int column) { if (target.holds(row, column)) runs[turn].store(target.at(row, column)); });
}

// A warp reads a register tile straight from a matrix, or writes one. Accesses are two elements wide at most.
template <int COLUMNS, class Element> __forceinline__ Tile<COLUMNS> load_tile(GlobalMatrix<const Element> source) {
  if (!source.aligned) return Tile<COLUMNS>::of([&](Place p) { return source.holds(p.row, p.column) ? float(*source.at(p.row, p.column)) : 0.0f; });
  Tile<COLUMNS> tile;
  for_places<COLUMNS, 2>([&](Place p) {
    const auto pair = source.holds(p.row, p.column) ? Vector<Element, 2>::load(source.at(p.row, p.column)) : Vector<Element, 2>{};
    tile[p] = pair[0], tile[p.next()] = pair[1];
  });
  return tile;
}

template <int COLUMNS, class Element> __forceinline__ void store_tile(GlobalMatrix<Element> target, const Tile<COLUMNS>& tile) {
  if (!target.aligned) return for_places<COLUMNS>([&](Place p) { if (target.holds(p.row, p.column)) *target.at(p.row, p.column) = tile[p]; });
  for_places<COLUMNS, 2>([&](Place p) {
    if (target.holds(p.row, p.column)) Vector<Element, 2>::round({tile[p], tile[p.next()]}).store(target.at(p.row, p.column));
  });
}
