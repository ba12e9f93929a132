{% include "lib/mbarrier.cuh" %}
{% include "mamba/ssd_backward/chunk.cuh" %}
{% include "mamba/ssd_backward/matmul.cuh" %}
// The shared memory of gradients.cu.j2.

constexpr int WARPS = CHUNK / 16, THREADS = 32 * WARPS;

// A matrix over pairs of tokens [j][i] is worked on PIECE columns at a time. A warp skips the pieces that lie wholly
// below the diagonal for its BAND of rows.
constexpr int PIECE = 32, BAND = Mma::ROWS > PIECE ? Mma::ROWS : PIECE;
__forceinline__ constexpr int band_start(uint32_t token) { return token / BAND * BAND; }
__forceinline__ constexpr int band_end(int token) { return band_start(token) + BAND; }

// The last LOADERS threads have the fewest pieces, so they also do what is left: the loads, <G, H>, and the sums over warps.
constexpr int LOADERS = CHUNK < 64 ? THREADS : THREADS / 2;
__forceinline__ constexpr bool is_loader(int row) { return 2 * row >= THREADS - LOADERS; }

// How many of the warps' pieces lie left of a column that starts a piece.
__forceinline__ constexpr uint32_t pieces_before(uint32_t column) {
  const uint32_t bands = column / BAND;
  return (bands * (bands + 1) / 2 * BAND + column % BAND * (bands + 1)) / PIECE * (BAND / 16);
}

// dscores, which is summed here because the registers are full of dB and dC. Each thread has its own elements.
struct ScoreGradients {
  float4 pieces[pieces_before(CHUNK)][PIECE / 8][32];

  __forceinline__ void clear() {
    for (uint32_t i = threadIdx.x; i < sizeof(pieces) / 16; i += THREADS) reinterpret_cast<float4*>(pieces)[i] = float4{};
  }

  // This thread's elements of the piece at a row and a column.
  __forceinline__ Tile<PIECE> load(uint32_t row, uint32_t column) const {
    Tile<PIECE> piece;
#pragma unroll
    for (int i = 0; i < PIECE / 8; ++i) {
      const float4 four = pieces[pieces_before(column) + row / 16][i][threadIdx.x % 32];
      piece.values[4 * i] = four.x, piece.values[4 * i + 1] = four.y, piece.values[4 * i + 2] = four.z, piece.values[4 * i + 3] = four.w;
    }
    return piece;
  }

  __forceinline__ void store(uint32_t row, uint32_t column, const Tile<PIECE>& piece) {
#pragma unroll
    for (int i = 0; i < PIECE / 8; ++i) {
      const float* four = piece.values + 4 * i;
      pieces[pieces_before(column) + row / 16][i][threadIdx.x % 32] = make_float4(four[0], four[1], four[2], four[3]);
    }
  }

  // One element, for j < band_end(i).
  __forceinline__ float& at(uint32_t j, uint32_t i) {
    float4& four = pieces[pieces_before(i / PIECE * PIECE) + j / 16][i % PIECE / 8][j % 8 * 4 + i % 8 / 2];
    return reinterpret_cast<float*>(&four)[j % 16 / 8 * 2 + i % 2];
  }
};

// What the warps found for one slice, before it is added up over them.
struct SliceSums {
  StepTerms rows;
  float pairs[WARPS][CHUNK];     // pair[j][i], summed over the warp's j
  float skips[WARPS][CHANNELS];  // x * dy, summed over the warp's tokens
};

struct Stage { TokenTile<CHUNK, CHANNELS> x, dy; };

struct Shared {
  TokenTile<CHUNK, WIDTH> b, c;
  Stage stages[2];
  StateTile h, g;
  ScoreGradients dscores;
  StepTable tables[2];
  SliceSums sums;
  float skips[2][CHANNELS];  // D
  float own_scores[CHUNK];   // B . C of each token
  float overlaps[2][WARPS];  // the loaders' shares of carry[last] <G, H>
  Mbarrier landed;           // for TMA
};

// The block's Shared, at an address that ptxas takes to be the same in all lanes but to depend on a loop's counter. It
// would otherwise work out every matmul's descriptors ahead of the loop, and keep them in registers that it needs.
__forceinline__ Shared& shared_within_loop(int counter) {
  const uint32_t address = __shfl_sync(~0u, shared_address(dynamic_shared()) + threadIdx.x % 32 * counter, 0);
  return *static_cast<Shared*>(__cvta_shared_to_generic(address));
}
