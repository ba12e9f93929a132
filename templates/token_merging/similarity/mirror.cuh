// Writes one group's 64 rows of a finished tile, and their mirror image, in squares of 64 x 64.
//
// The values wait in registers, already rounded, and each call of advance() sends one square through shared memory.
// So the stores can be spread over the next tile's matmuls. Nothing is taken from below the diagonal, which makes the
// result exactly symmetric.
constexpr int SIDE = 64, PER_VECTOR = 16 / sizeof(T);
using Square = SwizzledTile<T, SIDE, SIDE>;
using Pair = Vector<T, 2>;

struct MirrorWriter {
  Square& square;
  T* out;
{% if TMA_STORE %}
  const TensorMap& map;
{% endif %}
  const int tokens, group;
  Pair pairs[WIDTH / 4] = {};  // the next square is always the first 16
  int matrix = 0, row = 0, column = 0, end = 0;
  bool mirroring = false;

  // The value at an even column, and the next.
  __forceinline__ Pair& pair(Place p) { return pairs[p.index / 2]; }

  // Call it once `pairs` is filled.
  __forceinline__ void start(const GramTile& tile) {
    matrix = tile.matrix, row = tile.row + group * GROUP_ROWS, column = tile.column;
    end = row < tile.length ? min(column + tile.width(), tile.length) : 0;
    if (PADDED && column + WIDTH > tile.length) zero_padding(tile.length);
  }

  __forceinline__ void zero_padding(int length) {
    const int rows = length - row - row_in_group() - Place(0).row, columns = length - column - Place(0).column;
    for_places<WIDTH, 2>([&](Place p) {
      const int real = p.down() < rows ? columns - p.across() : 0;
      pair(p) = Pair::round({real > 0 ? pair(p)[0] : 0.0f, real > 1 ? pair(p)[1] : 0.0f});
    });
  }

  __forceinline__ void finish() {
#pragma unroll 1
    while (column < end) advance();
  }

  __forceinline__ void advance() {
    if (column >= end) return;
    if (column >= row) {
{% if TMA_STORE %}
      if (threadIdx.x % GROUP_THREADS == 0) tma_store_wait_read<0>();
{% endif %}
      group_sync(group);
      if (column == row) stage_diagonal();
      else if (mirroring) stage<true>();
      else stage<false>();
      send(mirroring ? column : row, mirroring ? row : column);
      mirroring = column > row && !mirroring;
      if (mirroring) return;
    }
    column += SIDE;
#pragma unroll
    for (int i = 16; i < WIDTH / 4; ++i) pairs[i - 16] = pairs[i];
  }

  template <bool TRANSPOSED> __forceinline__ void stage() {
    const int lane = threadIdx.x % 32, top = row_in_group();
{% if T.size == 2 %}
    // Operand::store does the same, but keeps more addresses in registers, and wide tiles then spill.
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const Pair* four = pairs + 4 * j;
      const uint32_t words[4] = {four[0].words[0], four[1].words[0], four[2].words[0], four[3].words[0]};
      const int left = 16 * j + lane / 16 * 8;
      if constexpr (TRANSPOSED) stmatrix_trans(square.at(left + lane % 8, top + lane / 8 % 2 * 8), words);
      else stmatrix(square.at(top + lane % 16, left), words);
    }
{% else %}
    for_places<SIDE, 2>([&](Place p) {
      const int y = top + p.row, x = p.column;
      if constexpr (TRANSPOSED) *square.at(x, y) = pair(p)[0], *square.at(x + 1, y) = pair(p)[1];
      else pair(p).store(square.at(y, x));
    });
{% endif %}
  }

  __forceinline__ void stage_diagonal() {
    stage<false>();
    group_sync(group);
    // Each thread copies along a diagonal that wraps around, which spreads both accesses over the banks.
    const int y = threadIdx.x % SIDE;
#pragma unroll 4
    for (int distance = 1 + threadIdx.x / SIDE % 2; distance <= SIDE / 2; distance += 2) {
      const int x = (y + distance) % SIDE;
      if (distance < SIDE / 2 || y < x) *square.at(max(x, y), min(x, y)) = *square.at(min(x, y), max(x, y));
    }
  }

  __forceinline__ void send(int top, int left) {
    const int member = threadIdx.x % GROUP_THREADS;
{% if TMA_STORE %}
    fence_proxy_async();
    group_sync(group);
    if (member == 0) tma_store(map, square, matrix, top, left), tma_store_commit();
{% else %}
    group_sync(group);
    T* corner = out + (int64_t(matrix) * tokens + top) * tokens + left;
    const auto copy = [&](auto piece) {
      constexpr int COUNT = decltype(piece)::BYTES / sizeof(T), ACROSS = SIDE / COUNT;
      const int x = member % ACROSS * COUNT, height = x < tokens - left ? min(SIDE, tokens - top) : 0;
#pragma unroll 4
      for (int y = member / ACROSS; y < height; y += GROUP_THREADS / ACROSS)
        piece.load(square.at(y, x)).store(corner + int64_t(y) * tokens + x);
    };
    if (tokens % PER_VECTOR == 0 && uintptr_t(out) % 16 == 0) copy(Vector<T, PER_VECTOR>{});
    else copy(Vector<T, 1>{});
{% endif %}
  }
};

// Zeroes the squares that are all padding, which no MirrorWriter sends. Both groups of every block call it, and their
// warps take the rows of all matrices in turn.
__forceinline__ void zero_padded_squares(T* out, Lengths lengths, uint32_t matrices) {
  constexpr uint32_t WARPS = 2 * GROUP_THREADS / 32;
  const uint32_t tokens = lengths.most, lane = threadIdx.x % 32;
  for (uint32_t row = blockIdx.x * WARPS + threadIdx.x / 32; row < matrices * tokens; row += gridDim.x * WARPS) {
    const uint32_t sent = (lengths[row / tokens] + SIDE - 1) / SIDE * SIDE, first = row % tokens < sent ? sent : 0;
    T* target = out + int64_t(row) * tokens;
    if (tokens % PER_VECTOR == 0 && uintptr_t(out) % 16 == 0) {
      for (uint32_t x = first + lane * PER_VECTOR; x < tokens; x += 32 * PER_VECTOR) Vector<T, PER_VECTOR>::zeros().store(target + x);
    } else {
      for (uint32_t x = first + lane; x < tokens; x += 32) target[x] = T(0.0f);
    }
  }
}
