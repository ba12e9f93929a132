{% include "lib/async_copy.cuh" %}
// Gram for sm_75 and later: 256 threads, which all copy and all multiply. The operand is a pointer to rows that are
// multiples of 16 bytes. The workspaces lie over the stages, so that two stages fit in 64 KiB.
struct Gram {
  static constexpr bool KEEPS_WORKSPACE = false;  // multiply() overwrites it
  static_assert(2 * WORKSPACE <= STAGES * sizeof(GramStage), "the workspaces must fit over the stages");

  const GramElement* operand;
  const int tokens, row_length, group = threadIdx.x / GROUP_THREADS;

  __forceinline__ Gram(const void* operand, int tokens, int row_length)
      : operand(static_cast<const GramElement*>(operand)), tokens(tokens), row_length(row_length) {}

  template <class Workspace> __forceinline__ Workspace& workspace() const {
    static_assert(sizeof(Workspace) <= WORKSPACE, "WORKSPACE is too small");
    return *reinterpret_cast<Workspace*>(dynamic_shared() + group * WORKSPACE);
  }

  template <class Scheduler, class Visit, class Finish = NoOtherWork>
  __forceinline__ void run(const Scheduler& scheduler, NoPrologue, Visit visit, Finish finish = {}) {
    scheduler(visit);
    finish();
  }

  template <int ROWS>
  __forceinline__ void load(SwizzledTile<GramElement, ROWS, GRAM_STEP>& target, int matrix, int first, int k) const {
    const int row = threadIdx.x / 8, column = threadIdx.x % 8 * 8;
    const GramElement* source = operand + (int64_t(matrix) * tokens + first + row) * row_length + k + column;
#pragma unroll
    for (int i = 0; i < ROWS; i += 32) {
      const bool inside = first + row + i < tokens && k + column < row_length;
      copy_async<16>(target.at(row + i, column), inside ? source + int64_t(i) * row_length : operand, inside);
    }
  }

  template <class Stage> static __forceinline__ void accumulate(Tile<WIDTH>& d, const Stage& stage) {
    const int lane = threadIdx.x % 32;
    uint32_t a[4][4];
#pragma unroll
    for (int k = 0; k < 4; ++k) ldmatrix(a[k], stage.rows.at(row_in_tile() + lane % 16, 16 * k + lane / 16 * 8));
#pragma unroll
    for (int j = 0; j < WIDTH / 8; ++j) {
      uint32_t b[2][4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if constexpr (Stage::TRANSPOSED) ldmatrix_trans(b[half], stage.columns.at(32 * half + lane, 8 * j));
        else ldmatrix(b[half], stage.columns.at(8 * j + lane % 8, 32 * half + lane / 8 * 8));
      }
      float run[4];
      const auto matmul = [&](int row_k, int column_k) {
        const uint32_t* column = b[column_k / 2] + column_k % 2 * 2;
        mma_m16n8k16<GramElement>(run, a[row_k], column[0], column[1]);
      };
#pragma unroll
      for (int i = 0; i < 4; ++i) run[i] = SPLIT ? 0.0f : d.values[4 * j + i];
#pragma unroll
      for (int k = 0; k < 4; ++k) matmul(k, SPLIT ? k ^ 2 : k);
      if constexpr (SPLIT) matmul(0, 0), matmul(1, 1);
#pragma unroll
      for (int i = 0; i < 4; ++i) d.values[4 * j + i] = SPLIT ? d.values[4 * j + i] + run[i] : run[i];
    }
  }

  template <class Work = NoOtherWork>
  __forceinline__ void multiply(Tile<WIDTH>& d, const GramTile& tile, Work = {}) const {
    multiply_stages<GramStage>(d, (row_length + GRAM_STEP - 1) / GRAM_STEP, [&](GramStage& stage, int step) {
      load(stage.rows, tile.matrix, tile.row, step * GRAM_STEP);
      load(stage.columns, tile.matrix, tile.column, step * GRAM_STEP);
    });
  }

  // fill(stage, step) starts the thread's copies into a stage. It is first called after a barrier.
  template <class Stage, class Fill> static __forceinline__ void multiply_stages(Tile<WIDTH>& d, int steps, Fill fill) {
    Stage* stages = dynamic_shared<Stage>();
    d = {};
#pragma unroll 1
    for (int step = 1 - STAGES; step < steps; ++step) {
      copy_async_wait<STAGES - 2>();
      __syncthreads();
      if (const int ahead = step + STAGES - 1; ahead < steps) fill(stages[ahead % STAGES], ahead);
      copy_async_commit();
      if (step >= 0) accumulate(d, stages[step % STAGES]);
    }
    __syncthreads();
  }
};
