{% include "mamba/ssd/hopper_shared.cuh" %}
// A consumer warpgroup of the Hopper kernel, which keeps one slice's state. The numbers are those of chunk.cuh.

struct Consumer {
  Shared& shared;
  int member, column;  // its slice within the block, and the warp's first channel within the slice

  using Tokens = Operand<T, CHUNK>;  // the warp's 16 channels of a chunk, transposed
  __forceinline__ auto own_part(SquareTile& tile) const { return tile_view(tile, 0, column).transposed(); }

  __forceinline__ const ScanTable& await(ConsumerRole<SLOTS>& role, uint32_t ahead = 0) const {
    role.wait(ahead);
    shared.slice_loads.wait(role.step + ahead);
    return shared.scan_tables[(role.step + ahead) % SCAN_TABLES][member];
  }

{% if OUTPUT %}
  // A lone consumer is ROOMY: it has the registers to run (3) beside (2). The others take one after the other.
  static constexpr bool ROOMY = BLOCK_HEADS == 1 && WIDTH <= 128;

  // Starts y^T = state C^T, rounding AT_ONCE of the state's columns at a time. If ROOMY, it then decays the state.
  __forceinline__ void start_readout(Tile<CHUNK>& y, Tile<WIDTH>& state, Stage& stage, float decay) const {
    constexpr int AT_ONCE = ROOMY ? WIDTH : 64;
#pragma unroll
    for (int first = 0; first < WIDTH; first += AT_ONCE) {
      if (first > 0) Mma::wait(y);
      const auto rounded = Operand<T, AT_ONCE>::round(state.columns<AT_ONCE>(first));
      if (ROOMY) state.scale(decay);
      Mma::pin(state);
      Mma::start(y, rounded, tile_view(stage.c, 0, first).transposed(), first > 0);
    }
  }

  __forceinline__ void scan_chunk(Tile<WIDTH>& state, Stage& stage, SquareTile& masked, const ScanTable& table, const RowVector& skip) const {
    const float decay = table.carry[CHUNK - 1];
    Tokens x, weighted;
    Tile<CHUNK> y;
    ColumnVector<16> carry[CHUNK / 16];
    if (ROOMY) x = Tokens::load(own_part(stage.x[member])), weighted = table.weigh(x);

    start_readout(y, state, stage, decay);                      // (2) y^T = state C^T
    if constexpr (ROOMY) {
      Mma::start(state, weighted, tile_view(stage.b));          // (3) state = state * carry[last] + (x^T * weight) B
#pragma unroll
      for (int first = 0; first < CHUNK; first += 16) carry[first / 16] = table.carry.columns(first);
      Mma::wait<1>(y);
    } else {
      Mma::wait(y);
      x = Tokens::load(own_part(stage.x[member]));
    }
#pragma unroll
    for (int first = 0; first < CHUNK; first += 16)             // (2) ... * carry
      y.columns<16>(first).scale(ROOMY ? carry[first / 16] : table.carry.columns(first));
{% if has_D %}
    for_places<CHUNK>([&](Place p) { y[p] = fmaf(skip[p], x[p], y[p]); });  // (2) ... + D x^T
{% endif %}
    Mma::start(y, x, tile_view(masked).transposed());           // (2) ... + x^T masked^T
    if constexpr (ROOMY) {
      Mma::wait(y, state);
    } else {
      Mma::wait(y, x);
      state.scale(table.carry[CHUNK - 1]);
      Mma::start(state, table.weigh(x), tile_view(stage.b));    // (3)
    }
    store_outputs(y, stage);
    if (!ROOMY) Mma::wait(state);  // NVRTC 12.9 crashes if this comes after the fence that releases the stage
  }

  // y takes the place of the warp's own columns of x.
  __forceinline__ void store_outputs(Tile<CHUNK>& y, Stage& stage) const {
    __syncwarp();
#pragma unroll
    for (int first = 0; first < CHUNK; first += 16) {
      Tile<16>& part = y.columns<16>(first);
{% if has_z %}
      const auto z = Operand<T, 16>::load(own_part(stage.z[member]).moved(0, first));
      for_places<16>([&](Place p) { part[p] *= silu(z[p]); });
{% endif %}
      Operand<T, 16>::round(part).store(own_part(stage.x[member]).moved(0, first));
    }
  }

  template <class Keep>
  __forceinline__ void scan(Tile<WIDTH>& state, uint32_t chunks, const RowVector& skip, Checkpoints& checkpoints, Keep keep) const {
#pragma unroll 1
    for (ConsumerRole role(shared.pipeline); role.step < chunks; role.release()) {
      checkpoints.before<CHUNK>(role.step, keep);
      const ScanTable& table = await(role);
      scan_chunk(state, shared.stage(role.step), shared.masked[role.stage()][member], table, skip);
    }
  }
{% else %}
  // (3) alone; returns the decay over all the chunks. Each one's inputs are weighed while the tensor cores take the last.
  __forceinline__ float summarise(Tile<WIDTH>& state, uint32_t chunks) const {
    ConsumerRole role(shared.pipeline);
    Tokens weighted;
    float decay, whole_decay = 1.0f;
    const auto prepare = [&](uint32_t ahead) {
      if (role.step + ahead >= chunks) return;
      const ScanTable& table = await(role, ahead);
      decay = table.carry[CHUNK - 1];
      weighted = table.weigh(Tokens::load(own_part(shared.stage(role.step + ahead).x[member])));
    };
    prepare(0);
#pragma unroll 1
    for (; role.step < chunks; role.release()) {
      state.scale(decay);
      whole_decay *= decay;
      Tokens current = weighted;
      Mma::pin(current);
      Mma::start(state, current, tile_view(shared.stage(role.step).b));
      prepare(1);
      Mma::wait(state, current);
    }
    return whole_decay;
  }
{% endif %}
};
