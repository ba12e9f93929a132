{% include "lib/tma.cuh" %}
{% include "lib/wgmma.cuh" %}
{% from "lib/wgmma.cuh.j2" import wgmma_widths %}
{{ wgmma_widths(128, WIDTH) }}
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
  const int group = warpgroup_index();
  int row_length;
  uint32_t step = 0;

  __forceinline__ Gram(const TensorMap& map, int, int row_length) : map(map), row_length(row_length) {}

  template <class Workspace> __forceinline__ Workspace& workspace() const {
    static_assert(sizeof(Workspace) <= WORKSPACE, "WORKSPACE is too small");
    return *reinterpret_cast<Workspace*>(shared.workspaces[group]);
  }

  // The two groups call visit(tile) for each of this block's tiles, and then finish().
  template <class Scheduler, class Prologue, class Visit, class Finish = NoOtherWork>
  __forceinline__ void run(const Scheduler& scheduler, const Prologue& prologue, Visit visit, Finish finish = {}) {
    constexpr bool HAS_PROLOGUE = !is_same<Prologue, NoPrologue>;
    if (threadIdx.x == 2 * GROUP_THREADS) {
      tma_prefetch_map(map);
      shared.pipeline.init(8);
    }
    __syncthreads();
    if (group == 2) {
      shrink_registers<HAS_PROLOGUE ? 56 : 40>();
      if (threadIdx.x >= 2 * GROUP_THREADS + 32) {
        prologue.work();
      } else if (threadIdx.x == 2 * GROUP_THREADS) {
        scheduler([&](const GramTile& tile) {
          prologue.await(tile.matrix);
          load(tile);
        });
      }
    } else {
      grow_registers<HAS_PROLOGUE ? 224 : 232>();
      scheduler([&](const GramTile& tile) {
        if constexpr (HAS_PROLOGUE) shared.pipeline.wait(step);  // so that visit() may read whatever else the prologue wrote
        visit(tile);
      });
      finish();
    }
  }

  // Such a tile's rows are its first columns, and are loaded only once.
  static __forceinline__ bool on_diagonal(const GramTile& tile) { return tile.row == tile.column; }

  __forceinline__ void load(const GramTile& tile) {
#pragma unroll 1
    for (int k = 0; k < row_length; k += GRAM_STEP, ++step) {
      const int rows = tile.width() + (on_diagonal(tile) ? 0 : GRAM_ROWS);
      Mbarrier& full = shared.pipeline.acquire(step, rows * GRAM_STEP * sizeof(GramElement));
      GramStage& stage = shared.stages[step % STAGES];
      if (!on_diagonal(tile)) tma_load(stage.rows, map, full, tile.matrix, tile.row, k);
      tma_load(stage.columns.at(0, 0), map, full, tile.matrix, tile.column, k);
      if (tile.width() > GRAM_ROWS)
        tma_load(stage.columns.at(GRAM_ROWS, 0), map, full, tile.matrix, tile.column + GRAM_ROWS, k);
    }
  }

  // Starts the matmuls of the next stage.
  template <class Stage, int COUNT> __forceinline__ void issue(float (&d)[COUNT], const GramTile& tile, bool accumulate) {
    const Stage& stage = reinterpret_cast<const Stage&>(shared.stages[step % STAGES]);
    const auto& rows = !Stage::TRANSPOSED && on_diagonal(tile) ? reinterpret_cast<const decltype(stage.rows)&>(stage.columns) : stage.rows;
    const auto matmul = [&](int row_k, int column_k, bool add) {
      if constexpr (Stage::TRANSPOSED) wgmma(d, k_major(rows, group * GROUP_ROWS, row_k), mn_major(stage.columns, column_k, 0), add);
      else wgmma(d, k_major(rows, group * GROUP_ROWS, row_k), k_major(stage.columns, 0, column_k), add);
    };
    shared.pipeline.wait(step++);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < GRAM_STEP; k += 16) matmul(k, SPLIT ? k ^ 32 : k, accumulate || k > 0);
    if constexpr (SPLIT) matmul(0, 0, true), matmul(16, 16, true);
    wgmma_commit();
  }

  // meanwhile(k) is called now and then while the tensor cores are busy, with how far along the rows they are.
  template <class Stage = GramStage, class Work = NoOtherWork>
  __forceinline__ void multiply(Tile<WIDTH>& d, const GramTile& tile, Work meanwhile = {}) {
    // Left unset, the accumulators would count as live since the last tile, and its epilogue could not reuse them.
    d = {};
{% if SPLIT %}
#pragma unroll 1
    for (int k = 0; k < row_length; k += 2 * GRAM_STEP) {
      Tile<WIDTH> run;
      issue<Stage>(run.values, tile, false);
      issue<Stage>(run.values, tile, true);
      meanwhile(k);
      wgmma_wait<1>();
      shared.pipeline.release_after_wgmma(step - 2);
      wgmma_wait<0>(run.values);
      shared.pipeline.release_after_wgmma(step - 1);
      for_places<WIDTH>([&](Place p) { d[p] += run[p]; });
    }
{% else %}
    const auto accumulate = [&](auto& sums) {
      int k = 0;
      pin_registers(sums);
#pragma unroll 1
      do {
        issue<Stage>(sums, tile, true);
        wgmma_wait<1>();
        if (k > 0) shared.pipeline.release_after_wgmma(step - 2);
        meanwhile(k);
      } while ((k += GRAM_STEP) < row_length);
      wgmma_wait<0>(sums);
    };
    if (tile.corner) accumulate(d.columns<GRAM_ROWS>(0).values);
    else accumulate(d.values);
    shared.pipeline.release_after_wgmma(step - 1);
{% endif %}
  }
};
