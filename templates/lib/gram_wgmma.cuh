{% include "lib/tma.cuh" %}
{% include "lib/wgmma.cuh" %}
{% from "lib/wgmma.cuh.j2" import wgmma_widths %}
{{ wgmma_widths(WIDTH) }}
// Gram for sm_90a: 384 threads. One thread of the third warpgroup keeps a ring of stages full, running ahead into the
// next tile while the two groups finish this one. The operand is a tensor map with a box of GRAM_ROWS x GRAM_STEP.
struct Gram {
  static constexpr bool KEEPS_WORKSPACE = true;  // multiply() leaves it alone

  struct Shared {
    GramStage stages[STAGES];
    uint8_t workspaces[2][WORKSPACE];
    Pipeline<STAGES> pipeline;
  };

  Shared& shared = *dynamic_shared<Shared>();
  const TensorMap& map;
  const int steps, group = warpgroup_index();
  uint32_t step = 0;

  __forceinline__ Gram(const TensorMap& map, int, int row_length) : map(map), steps((row_length + GRAM_STEP - 1) / GRAM_STEP) {}

  template <class Workspace> __forceinline__ Workspace& workspace() const {
    static_assert(sizeof(Workspace) <= WORKSPACE, "WORKSPACE is too small");
    return *reinterpret_cast<Workspace*>(shared.workspaces[group]);
  }

  // The two groups call visit(tile) for each of this block's tiles, and then finish().
  template <class Walk, class Visit, class Finish = NoOtherWork>
  __forceinline__ void run(const Walk& walk, Visit visit, Finish finish = {}) {
    if (threadIdx.x == 2 * GROUP_THREADS) {
      tma_prefetch_map(map);
      shared.pipeline.init(8);
    }
    __syncthreads();
    if (group == 2) {
      shrink_registers<40>();
      if (threadIdx.x == 2 * GROUP_THREADS) walk([&](const GramTile& tile) { load(tile); });
    } else {
      grow_registers<232>();
      walk(visit);
      finish();
    }
  }

  __forceinline__ void load(const GramTile& tile) {
#pragma unroll 1
    for (int k = 0; k < steps * GRAM_STEP; k += GRAM_STEP, ++step) {
      Mbarrier& full = shared.pipeline.acquire(step, sizeof(GramStage));
      GramStage& stage = shared.stages[step % STAGES];
      tma_load(stage.rows, map, full, tile.matrix, tile.row, k);
#pragma unroll
      for (int row = 0; row < WIDTH; row += GRAM_ROWS)
        tma_load(stage.columns.at(row, 0), map, full, tile.matrix, tile.column + row, k);
    }
  }

  // Starts the products of the next stage.
  __forceinline__ void issue(float (&d)[WIDTH / 2], bool accumulate) {
    const GramStage& stage = shared.stages[step % STAGES];
    const auto product = [&](int row_k, int column_k, bool add) {
      wgmma(d, k_major(stage.rows, group * GROUP_ROWS, row_k), k_major(stage.columns, 0, column_k), add);
    };
    shared.pipeline.wait(step++);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < GRAM_STEP; k += 16) product(k, SPLIT ? k ^ 32 : k, accumulate || k > 0);
    if constexpr (SPLIT) product(0, 0, true), product(16, 16, true);
    wgmma_commit();
  }

  // meanwhile() is called now and then while the tensor cores are busy.
  template <class Work = NoOtherWork>
  __forceinline__ void multiply(float (&d)[WIDTH / 2], const GramTile&, Work meanwhile = {}) {
{% if SPLIT %}
#pragma unroll
    for (int i = 0; i < WIDTH / 2; ++i) d[i] = 0.0f;
#pragma unroll 1
    for (int k = 0; k < steps; k += 2) {
      float run[WIDTH / 2];
      issue(run, false);
      issue(run, true);
      meanwhile();
      wgmma_wait<1>();
      shared.pipeline.release(step - 2);
      wgmma_wait<0>(run);
      shared.pipeline.release(step - 1);
#pragma unroll
      for (int i = 0; i < WIDTH / 2; ++i) d[i] += run[i];
    }
{% else %}
    int k = 0;
#pragma unroll 1
    do {
      issue(d, k > 0);
      wgmma_wait<1>();
      if (k > 0) shared.pipeline.release(step - 2);
      meanwhile();
    } while (++k < steps);
    wgmma_wait<0>(d);
    shared.pipeline.release(step - 1);
{% endif %}
  }
};
