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

// One token thread's share of copying a dense array, one Tile after another.
template <class Tile> struct DenseFetcher {
  static constexpr int PIECES = sizeof(Tile) / 16;
  const float4* source;
  int thread;

  __forceinline__ DenseFetcher(const float* start, int token_thread)
      : source(reinterpret_cast<const float4*>(start) + token_thread), thread(token_thread) {}

  __forceinline__ void fetch_next(Tile& tile) {
#pragma unroll
    for (int first = 0; first < PIECES; first += TOKEN_THREADS) {
      if (first + TOKEN_THREADS <= PIECES || first + thread < PIECES)
        copy_async<16>(reinterpret_cast<float4*>(&tile) + thread + first, source + first);
    }
    source += PIECES;
  }
};

// The same for u or dt, whose rows may be strided, ragged or misaligned.
struct RowFetcher {
  static constexpr int WIDTH = 16 / sizeof(T), PER_ROW = TILE_CHANNELS / WIDTH, ROWS_AT_ONCE = TOKEN_THREADS / PER_ROW;
  const T* source;
  int64_t jump;
  int row, column, columns;
  bool whole_vectors;

  __forceinline__ RowFetcher(const T* corner, int64_t stride, int channels, int thread)
      : jump(ROWS_AT_ONCE * stride), row(thread / PER_ROW), column(thread % PER_ROW * WIDTH) {
    source = corner + row * stride + column;
    columns = channels - column;
    whole_vectors = reinterpret_cast<uintptr_t>(corner) % 16 == 0 && stride % WIDTH == 0 && columns >= WIDTH;
  }

  // Rows past the last of `tokens` are set to `padding`.
  __forceinline__ void fetch_next(T (&tile)[TILE_TOKENS][TILE_CHANNELS], int tokens, float padding) {
    if (whole_vectors && tokens == TILE_TOKENS) {
#pragma unroll
      for (int first = 0; first < TILE_TOKENS; first += ROWS_AT_ONCE, source += jump)
        copy_async<16>(&tile[first + row][column], source);
      return;
    }
    float filler[WIDTH];
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) filler[i] = padding;
#pragma unroll 1
    for (int token = row; token < TILE_TOKENS; token += ROWS_AT_ONCE, source += jump) {
      T* target = &tile[token][column];
      if (token >= tokens) Vector<T, WIDTH>::round(filler).store(target);
      else if (whole_vectors) copy_async<16>(target, source);
      else Vector<T, WIDTH>::load_first(source, columns).store(target);
    }
  }
};

__forceinline__ int next_stage(int stage) { return stage + 1 == STAGES ? 0 : stage + 1; }
