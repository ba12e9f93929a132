{% include "lib/swizzle.cuh" %}
{% include "lib/tile_copy.cuh" %}
{% include "mamba/deferred/cache.cuh" %}
// A block takes a slab of one head's state: SLAB rows, which it copies to shared memory at once, so that the bytes in
// flight cost no registers. Each half-warp then takes ROWS of them at a time, a lane PASSES vectors of WIDTH columns.
constexpr int SLABS = (HEAD_DIM + SLAB - 1) / SLAB, COLUMNS = PASSES * HALF_WARP * WIDTH;
constexpr int ROWS_AT_ONCE = BLOCK_DIM / HALF_WARP * ROWS;

struct Slab {
  uint32_t sequence, head, group;
  int first, rows;  // of the head's state

  __forceinline__ Slab(uint32_t heads, uint32_t heads_per_group) {
    const uint32_t item = blockIdx.x / SLABS;
    sequence = item / heads, head = item % heads, group = head / heads_per_group;
    first = blockIdx.x % SLABS * SLAB, rows = HEAD_DIM % SLAB == 0 ? SLAB : min(SLAB, int(HEAD_DIM) - first);
  }

  // Calls visit(row) with the first of each ROWS rows that are this half-warp's. Both halves of a warp make each call.
  template <class Visit> __forceinline__ void for_strips(Visit visit) const {
#pragma unroll 1
    for (int row = threadIdx.x / 32 * 2 * ROWS; row < rows; row += ROWS_AT_ONCE) visit(row + threadIdx.x / HALF_WARP % 2 * ROWS);
  }
};

template <class Element> __forceinline__ GlobalMatrix<Element> matrix(Element* data, int64_t stride, int rows, int columns) {
  return {data, stride, rows, columns, (reinterpret_cast<uintptr_t>(data) | (stride | columns) * sizeof(Element)) % 16 == 0};
}

// The block starts to copy a matrix to a tile, and zeros to the rest of the tile.
template <bool EVICT_FIRST = false, class Stored, class Element> __forceinline__ void stage(Stored& tile, GlobalMatrix<Element> source) {
  const GlobalMatrix<const Element> constant{source.data, source.stride, source.rows, source.columns, source.aligned};
  copy_tile_async<BLOCK_DIM, EVICT_FIRST>(tile, constant, threadIdx.x);
}

__forceinline__ void finish_staging() {
  copy_async_commit();
  copy_async_wait<0>();
  __syncthreads();
}

// What a fold reads: the slab, and the cached tokens' x and B.
struct StateAndCache {
  PaddedTile<STATE, SLAB, COLUMNS> state;
  PaddedTile<T, CAPACITY, SLAB> x;
  PaddedTile<BC, CAPACITY, COLUMNS> B;
};

// A lane's part of ROWS rows of the state, in f32.
struct Strip {
  float h[ROWS][PASSES][WIDTH];

  static __forceinline__ int column(int pass) { return (pass * HALF_WARP + threadIdx.x % HALF_WARP) * WIDTH; }

  // Calls visit(value of the state, its row, the value of `keys` in its column).
  template <class Visit> __forceinline__ void for_values(const BC* keys, Visit visit) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const auto key = Vector<BC, WIDTH>::load(keys + column(pass));
#pragma unroll
      for (int i = 0; i < WIDTH * ROWS; ++i) visit(h[i % ROWS][pass][i / ROWS], i % ROWS, key[i / ROWS]);
    }
  }

  template <class Visit> __forceinline__ void for_vectors(Visit visit) {
#pragma unroll
    for (int i = 0; i < ROWS * PASSES; ++i) visit(h[i / PASSES][i % PASSES], i / PASSES, column(i % PASSES));
  }

  __forceinline__ Strip(const StateAndCache& staged, int first) {
    for_vectors([&](float (&values)[WIDTH], int row, int column) {
      const auto stored = Vector<STATE, WIDTH>::load(staged.state.at(first + row, column));
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) values[i] = stored[i];
    });
  }

  // Takes in the first `tokens` cached tokens, and writes the rows to the slab in global memory.
  __forceinline__ void fold(const StateAndCache& staged, int first, int tokens, const Decays& decays, GlobalMatrix<STATE> slab) {
    for_vectors([&](float (&values)[WIDTH], int, int) {
      for (float& value : values) value *= decays.decay;
    });
#pragma unroll 2
    for (int token = 0; token < tokens; ++token) {
      const float weight = __shfl_sync(WHOLE_WARP, decays.weight, token);
      const auto x = Vector<T, ROWS>::load(staged.x.at(token, first));
      for_values(staged.B.at(token, 0), [&](float& value, int row, float b) { value = fmaf(weight * x[row], b, value); });
    }
    for_vectors([&](float (&values)[WIDTH], int row, int column) {
      if (!slab.holds(first + row, column)) return;
      const auto rounded = Vector<STATE, WIDTH>::round(values);
      if (slab.aligned) rounded.store(slab.at(first + row, column));
      else rounded.store_first(slab.at(first + row, column), STATE_DIM - column);
    });
  }

  // This lane's share of each row's C . h.
  __forceinline__ void read_out(const BC* C, float (&sums)[ROWS]) {
    for (float& sum : sums) sum = 0.0f;
    for_values(C, [&](float value, int row, float c) { sums[row] = fmaf(value, c, sums[row]); });
  }
};

// Sums each row's shares over half a warp, and gives a lane the sum of row `lane * ROWS / 16`. Partners swap half of
// their rows at each stage, which takes far fewer shuffles than summing the rows one by one.
__forceinline__ float sum_rows(float (&sums)[ROWS]) {
#pragma unroll
  for (int distance = HALF_WARP / 2; distance > 0; distance /= 2) {
    const int half = ROWS * distance / HALF_WARP;
    const bool upper = threadIdx.x & distance;
#pragma unroll
    for (int i = 0; i < ROWS / 2; ++i)
      if (i < half) {
        const float low = sums[i], high = sums[i + half];
        sums[i] = (upper ? high : low) + __shfl_xor_sync(WHOLE_WARP, upper ? low : high, distance);
      }
    if (half == 0) sums[0] += __shfl_xor_sync(WHOLE_WARP, sums[0], distance);
  }
  return sums[0];
}
