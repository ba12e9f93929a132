// A tile is TILE_CHUNKS chunks of TILE_CHANNELS channels. Here is its place in shared memory, and how it gets there.
constexpr int TILE_TOKENS = TILE_CHUNKS * CHUNK;
constexpr int STATE_THREADS = 2 * TILE_CHANNELS, TOKEN_THREADS = TILE_CHUNKS * TILE_CHANNELS;

struct Inputs {
  T u[TILE_TOKENS][TILE_CHANNELS], dt[TILE_TOKENS][TILE_CHANNELS];
  float4 overlaps[TILE_CHUNKS][CHUNK][2];
};

// What the two kinds of warp hand each other for one chunk: w[7] and p[7] one way, C . h the other, in w's place.
struct Exchange {
  float2 pairs[CHUNK / 2][TILE_CHANNELS + 4];  // padded, so that a warp's four pairs of tokens fall in different banks
  float decay[TILE_CHANNELS];
};

struct Shared {
  Fragment fragments[STAGES][TILE_CHUNKS][SLICES][32];
  Inputs inputs[STAGES];
  Exchange exchange[2][TILE_CHUNKS];
};
static_assert(sizeof(Shared) == SHARED_BYTES, "the declaration and the template disagree about shared memory");

// The token threads copy a dense array together.
template <class Array> __forceinline__ void fetch_dense(Array& target, const float* source, int thread) {
  constexpr int PIECES = sizeof(Array) / 16;
#pragma unroll
  for (int first = 0; first < PIECES; first += TOKEN_THREADS) {
    const int i = first + thread;
    if (first + TOKEN_THREADS <= PIECES || i < PIECES) copy_async<16>(reinterpret_cast<float4*>(&target) + i, source + 4 * i);
  }
}

// One token thread's share of copying u or dt, tile after tile. Whatever lies outside the array becomes zero.
struct RowFetcher {
  static constexpr int WIDTH = 16 / sizeof(T), PER_ROW = TILE_CHANNELS / WIDTH, ROWS_AT_ONCE = TOKEN_THREADS / PER_ROW;
  const T* source;
  int64_t stride;
  int row, column, columns;
  bool aligned;

  __forceinline__ RowFetcher(const T* corner, int64_t row_stride, int channels, int thread)
      : stride(row_stride), row(thread / PER_ROW), column(thread % PER_ROW * WIDTH) {
    source = corner + row * stride + column;
    columns = max(0, min(WIDTH, channels - column));
    aligned = reinterpret_cast<uintptr_t>(corner) % 16 == 0 && stride % WIDTH == 0;
  }

  __forceinline__ void fetch_next(T (&tile)[TILE_TOKENS][TILE_CHANNELS], int tokens) {
#pragma unroll
    for (int first = 0; first < TILE_TOKENS; first += ROWS_AT_ONCE, source += ROWS_AT_ONCE * stride) {
      const int count = first + row < tokens ? columns : 0;
      T* target = &tile[first + row][column];
      if (aligned) copy_async_partial<16>(target, source, count * sizeof(T));
      else Vector<T, WIDTH>::load_first(source, count).store(target);
    }
  }
};
