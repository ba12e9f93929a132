{% include "token_merging/similarity/moments.cuh" %}
// Reduces one group's 64 rows of a square of logits to a summary of each row and, above the diagonal, of each column.
//
// The work comes in chunks of 32 columns. now() does them all. After later(), the logits wait in registers and each
// call of advance() does one, so that the exponentials can be spread over the next tile's matmuls.
constexpr int SIDE = GRAM_ROWS, CHUNKS = SIDE / 32;
constexpr int EARLY = SPLIT, WAITING = 32 * (CHUNKS - EARLY);  // split matmuls leave room for one chunk fewer to wait

struct WarpSpace {
  alignas(16) float transposed[32][20];  // a chunk's columns of 16 rows, padded against bank conflicts
  float summaries[3][SIDE];
};

struct Summariser {
  WarpSpace (&spaces)[4];
  float* partials;
  const int tokens, slots, group;
  GramTile square = {};
  Tile<WAITING> waiting = {};  // the next chunk is always the first
  int done = CHUNKS + 1;
  Moments rows[2], swept[2];  // this thread's part of its two rows: in this square, and in the sweep before it

  __forceinline__ bool mirrored() const { return SYMMETRIC && square.column > square.row; }

  // Wide tiles also summarise the columns of a square on the diagonal, in vain: that halves their code.
  __forceinline__ bool with_columns() const { return WIDTH > SIDE ? SYMMETRIC : mirrored(); }

  __forceinline__ void now(const Tile<SIDE>& logits, const GramTile& place) {
    start(logits, place);
    if (with_columns()) {
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; ++chunk) add<true>(logits.columns<32>(32 * chunk), chunk);
    } else {
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; ++chunk) add<false>(logits.columns<32>(32 * chunk), chunk);
    }
    publish();
  }

  __forceinline__ void later(const Tile<SIDE>& logits, const GramTile& place) {
    start(logits, place);
    if constexpr (EARLY) add_either(logits.columns<32>(0), 0);
    waiting = logits.columns<WAITING>(32 * EARLY);
    done = EARLY;
  }

  __forceinline__ void advance() {
    if (done > CHUNKS) return;
    if (done == CHUNKS) {
      publish();
    } else {
      add_either(waiting.columns<32>(0), done);
      for_places<WAITING - 32>([&](Place p) { waiting[p] = waiting.columns<WAITING - 32>(32)[p]; });
    }
    ++done;
  }

  __forceinline__ void finish() {
#pragma unroll 1
    while (done <= CHUNKS) advance();
  }

  __forceinline__ void start(const Tile<SIDE>& logits, const GramTile& place) {
    square = place;
    float tops[4] = {logits.values[0], logits.values[1], logits.values[2], logits.values[3]};  // two for each row
#pragma unroll
    for (int i = 4; i < SIDE / 2; ++i) tops[i % 4] = fmaxf(tops[i % 4], logits.values[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) rows[half] = {warp_max<4>(fmaxf(tops[2 * half], tops[2 * half + 1]))};
  }

  __forceinline__ void add_either(const Tile<32>& logits, int chunk) {
    if (with_columns()) add<true>(logits, chunk);
    else add<false>(logits, chunk);
  }

  // Passing a chunk through shared memory gives each lane a whole column, which costs less than reducing across lanes.
  template <bool COLUMNS> __forceinline__ void add(const Tile<32>& logits, int chunk) {
    const int lane = threadIdx.x % 32;
    WarpSpace& space = spaces[threadIdx.x / 32 % 4];
    if constexpr (COLUMNS) {
      __syncwarp();
      for_places<32>([&](Place p) { space.transposed[p.column][p.row] = logits[p]; });
      __syncwarp();
    }
    for_places<32>([&](Place p) { rows[p.down() / 8].add(logits[p]); });
    if constexpr (COLUMNS) {
      float4 fours[4];
      Moments column;
#pragma unroll
      for (int i = 0; i < 4; ++i) fours[i] = reinterpret_cast<const float4*>(space.transposed[lane])[i];
#pragma unroll
      for (const float4& t : fours) column.top = fmaxf(column.top, fmaxf(fmaxf(t.x, t.y), fmaxf(t.z, t.w)));
#pragma unroll
      for (const float4& t : fours) column.add(t.x), column.add(t.y), column.add(t.z), column.add(t.w);
      column.store(&space.summaries[0][32 * chunk + lane], SIDE);
    }
  }

  __forceinline__ void write(const Moments& summary, int slot, int token) const {
    float* target = partials + (int64_t(square.matrix) * slots + slot) * 3 * tokens + token;
    if (token < tokens) summary.store(target, tokens);
  }

  __forceinline__ void publish() {
    if (mirrored()) {
      const int member = threadIdx.x % GROUP_THREADS;
      Moments by_warp[4];
      group_sync(group);
#pragma unroll
      for (int warp = 0; warp < 4; ++warp) by_warp[warp] = Moments::load(&spaces[warp].summaries[0][member], SIDE);
      group_sync(group);
      write(Moments::merge(by_warp), square.row / GROUP_ROWS + group, square.column + member);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half)
      swept[half] = SYMMETRIC || square.first ? rows[half] : Moments::merge<2>({swept[half], rows[half]});
    if (!SYMMETRIC && !square.last) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Moments whole{swept[half].top, warp_sum<4>(swept[half].weight), warp_sum<4>(swept[half].moment)};
      const int token = square.row + row_in_tile() + Place(2 * half).row;
      const int sweep = SYMMETRIC ? square.column / SIDE : square.sweep;
      if (threadIdx.x % 4 == 0) write(whole, sweep_slot(square.row, sweep), token);
    }
  }
};
