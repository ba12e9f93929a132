{% include "lib/reduce.cuh" %}
{% include "token_merging/similarity/moments.cuh" %}
// Reduces one group's 64 rows of a square of logits to a summary of each row and, above the diagonal, of each column.
//
// The work comes in chunks of 32 columns. now() does them all. After later(), the logits wait in registers and each
// call of advance() does one, so that the exponentials can be spread over the next tile's matmuls.
constexpr int SIDE = GRAM_ROWS, CHUNKS = SIDE / 32;
constexpr int EARLY = SPLIT, WAITING = 16 * (CHUNKS - EARLY);  // split matmuls leave room for one chunk fewer to wait

struct WarpSpace {
  alignas(16) float transposed[32][20];  // a chunk's columns of 16 rows, padded against bank conflicts
  float summaries[3][SIDE];
};

struct Summariser {
  WarpSpace (&spaces)[4];
  float* partials;
  const int tokens, slots, group;
  GramTile square = {};
  float waiting[WAITING] = {};  // the next chunk is always the first 16
  int done = CHUNKS + 1;
  Moments rows[2], swept[2];  // this thread's part of its two rows: in this square, and in the sweep before it

  __forceinline__ bool mirrored() const { return SYMMETRIC && square.column > square.row; }

  // Wide tiles also summarise the columns of a square on the diagonal, in vain: that halves their code.
  __forceinline__ bool with_columns() const { return WIDTH > SIDE ? SYMMETRIC : mirrored(); }

  __forceinline__ void now(const float* logits, const GramTile& place) {
    start(logits, place);
    if (with_columns()) {
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; ++chunk) add<true>(logits + 16 * chunk, chunk);
    } else {
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; ++chunk) add<false>(logits + 16 * chunk, chunk);
    }
    publish();
  }

  __forceinline__ void later(const float* logits, const GramTile& place) {
    start(logits, place);
    if constexpr (EARLY) add_either(logits, 0);
#pragma unroll
    for (int i = 0; i < WAITING; ++i) waiting[i] = logits[16 * EARLY + i];
    done = EARLY;
  }

  __forceinline__ void advance() {
    if (done > CHUNKS) return;
    if (done == CHUNKS) {
      publish();
    } else {
      add_either(waiting, done);
#pragma unroll
      for (int i = 16; i < WAITING; ++i) waiting[i - 16] = waiting[i];
    }
    ++done;
  }

  __forceinline__ void finish() {
#pragma unroll 1
    while (done <= CHUNKS) advance();
  }

  __forceinline__ void start(const float* logits, const GramTile& place) {
    square = place;
    float tops[4] = {logits[0], logits[1], logits[2], logits[3]};
#pragma unroll
    for (int i = 4; i < SIDE / 2; ++i) tops[i % 4] = fmaxf(tops[i % 4], logits[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) rows[half] = {warp_max<4>(fmaxf(tops[2 * half], tops[2 * half + 1]))};
  }

  __forceinline__ void add_either(const float* logits, int chunk) {
    if (with_columns()) add<true>(logits, chunk);
    else add<false>(logits, chunk);
  }

  // Passing a chunk through shared memory gives each lane a whole column, which costs less than reducing across lanes.
  template <bool COLUMNS> __forceinline__ void add(const float* logits, int chunk) {
    const int lane = threadIdx.x % 32;
    WarpSpace& space = spaces[threadIdx.x / 32 % 4];
    if constexpr (COLUMNS) {
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 16; ++i)
        space.transposed[i / 4 * 8 + lane % 4 * 2 + i % 2][lane / 4 + i / 2 % 2 * 8] = logits[i];
      __syncwarp();
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) rows[i / 2 % 2].add(logits[i]);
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
      const int token = square.row + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
      const int sweep = SYMMETRIC ? square.column / SIDE : square.sweep;
      if (threadIdx.x % 4 == 0) write(whole, sweep_slot(square.row, sweep), token);
    }
  }
};
