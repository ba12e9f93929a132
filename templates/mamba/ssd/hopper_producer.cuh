{% include "mamba/ssd/hopper_shared.cuh" %}
// The producer warpgroup of the Hopper kernel. It runs ahead of the consumers, and does all that needs no state.

constexpr bool PACKED = {{ has_cu_seqlens }};

// The TMA copies, which one thread issues.
struct Copies {
  Shared& shared;
  const BlockWork& work;
  const TensorMap &x, &b{{ ", &c, &y" if OUTPUT else "" }}{{ ", &z" if OUTPUT and has_z else "" }};

  __forceinline__ void load_group(uint32_t chunk) const {
    Mbarrier& landed = shared.group_loads.expect(chunk, sizeof(StateTile) * (1 + OUTPUT));
    tma_load(shared.stage(chunk).b, b, landed, work.batch, work.start + chunk * CHUNK, work.group, 0);
{% if OUTPUT %}
    tma_load(shared.stage(chunk).c, c, landed, work.batch, work.start + chunk * CHUNK, work.group, 0);
{% endif %}
  }

  __forceinline__ void load_slices(uint32_t chunk) const {
    Mbarrier& landed = shared.slice_loads.expect(chunk, work.members * sizeof(SquareTile) * {{ 2 if OUTPUT and has_z else 1 }});
    work.for_members([&](int member) {
{% for name in ("x", "z") if name == "x" or (OUTPUT and has_z) %}
      tma_load(shared.stage(chunk).{{ name }}[member], {{ name }}, landed, work.batch, work.start + chunk * CHUNK, work.head(member), work.channel(member));
{% endfor %}
    });
  }

  // TMA would write a short chunk over the next packed sequence, so store_short_chunk() takes that one.
  __forceinline__ void store_outputs(uint32_t chunk) const {
{% if OUTPUT %}
    if (PACKED && work.length - chunk * CHUNK < CHUNK) return;
    work.for_members([&](int member) {
      tma_store(y, shared.stage(chunk).x[member], work.batch, work.start + chunk * CHUNK, work.head(member), work.channel(member));
    });
    tma_store_commit();
{% endif %}
  }
};

__forceinline__ void store_short_chunk(Shared& shared, const BlockWork& work, TokenArray<T, HEAD_DIM> y) {
  const int first = work.length / CHUNK * CHUNK, column = threadIdx.x % 8 * 8;
  work.for_members([&](int member) {
#pragma unroll 1
    for (int row = threadIdx.x % 128 / 8; first + row < work.length && work.channel(member) + column < HEAD_DIM; row += 16) {
      const auto values = Vector<T, 8>::load(shared.stage(work.length / CHUNK).x[member].at(row, column));
      values.store(y.at(0, work.start + first + row, work.head(member)) + work.channel(member) + column);
    }
  });
}

// One warp's share of the tables. Later warps have more masked scores to fill, so the first drives TMA and the next ones
// take a slice each.
struct Tabulator {
  Shared& shared;
  const BlockWork& work;
  HeadSteps steps;
  int member, offset;  // its slice, and its chunk of each TABLES_AT_ONCE
  HeadSteps::Fetched next[2];

  template <class StepsOf>
  __forceinline__ Tabulator(Shared& shared, const BlockWork& work, int warp, StepsOf steps_of) : shared(shared), work(work) {
    member = BLOCK_HEADS == 1 ? 0 : OUTPUT && BLOCK_HEADS == 3 ? warp : warp - 1, offset = BLOCK_HEADS == 1 ? warp : 0;
    steps = steps_of(work.head(has_slice() ? member : 0));
    if (has_slice() && work.chunks() > 0) fetch(offset);
  }

  __forceinline__ bool has_slice() const { return member >= 0 && member < work.members; }

  __forceinline__ void fetch(uint32_t chunk) {
#pragma unroll
    for (int i = 0; i < 2; ++i) next[i] = steps.fetch(work.start + min(chunk * CHUNK + threadIdx.x % 32 * 2 + i, work.length - 1));
  }

  // After all four warps have called it, the tables are filled up to chunk `first`.
  __forceinline__ void advance(uint32_t first) {
    const uint32_t chunk = first + offset;
    if (!has_slice() || first % TABLES_AT_ONCE || chunk >= work.chunks()) return;
    const int left = work.length - chunk * CHUNK - threadIdx.x % 32 * 2;
    const StepAndDecay even = steps.finish(next[0], left > 0), odd = steps.finish(next[1], left > 1);
    fetch(chunk + TABLES_AT_ONCE);
    fill_tables(shared.mask_tables[chunk % MASK_TABLES][member], shared.scan_tables[chunk % SCAN_TABLES][member], even, odd);
  }
};

{% if OUTPUT %}
// Starts C B^T. ptxas cannot overlap a matmul that has a condition, so one past the last chunk is made too, from tiles
// that nobody writes.
__forceinline__ void start_scores(Tile<CHUNK>& scores, Shared& shared, uint32_t wanted, uint32_t chunks) {
  const uint32_t chunk = min(wanted, chunks - 1);
  Stage& stage = shared.stage(chunk);
  shared.group_loads.wait(chunk);
  Mma::start<WIDTH>(scores, tile_view(stage.c), tile_view(wanted < chunks ? stage.b : stage.c).transposed(), false);
}

// Line (1) of chunk.cuh, for the 16 rows from ROW on. Blocks above the diagonal stay zero throughout, and in those below
// it a decay is a row's factor times a column's.
template <int ROW> __forceinline__ void mask_scores(SquareTile& masked, const Tile<CHUNK>& scores, const MaskTable& table) {
  const RowVector to = table.cumulative.rows(ROW);
  const auto from = table.cumulative.columns(ROW), step = table.step.columns(ROW);
  auto diagonal = Tile<16>::of([&](Place p) { return scores.columns<16>(ROW)[p] * step[p] * fast_exp2(to[p] - from[p]); });
  diagonal.keep_lower();

  Operand<T, 16> blocks[ROW / 16 + 1];
  blocks[ROW / 16] = Operand<T, 16>::round(diagonal);
#pragma unroll
  for (int first = 0; first < ROW; first += 16) {
    const auto onward = RowVector::of([&](Place p) { return fast_exp2(to[p] - table.cumulative[first + 15]); });
    const auto reach = table.reach.columns(first);
    blocks[first / 16] = Operand<T, 16>::of([&](Place p) { return scores.columns<16>(first)[p] * reach[p] * onward[p]; });
  }
  // The swizzle puts each block at the first one's address with some bits flipped, which keeps no address in a register.
  const uint32_t address = shared_address(tile_view(masked).lane_row());
#pragma unroll
  for (int block = 0; block <= ROW / 16; ++block)
    stmatrix(static_cast<T*>(__cvta_shared_to_generic(address ^ 32 * block)) + ROW * masked.PITCH, blocks[block].blocks[0].words);
}

__forceinline__ void mask_for_members(Shared& shared, uint32_t chunk, const Tile<CHUNK>& scores, int members, int warp) {
#pragma unroll 1
  for (int member = 0; member < members; ++member) {
    SquareTile& masked = shared.masked[chunk % SLOTS][member];
    const MaskTable& table = shared.mask_tables[chunk % MASK_TABLES][member];
    if (warp == 3) mask_scores<48>(masked, scores, table);
    else if (warp == 2) mask_scores<32>(masked, scores, table);
    else if (warp == 1) mask_scores<16>(masked, scores, table);
    else mask_scores<0>(masked, scores, table);
  }
  fence_proxy_async();
}
{% endif %}

// Zeroes the rows of the next packed sequence, since a weight of zero would not stop a NaN.
__forceinline__ void clear_past_end(Shared& shared, const BlockWork& work, uint32_t chunk) {
  const int tokens = work.length - chunk * CHUNK;
  if (!PACKED || tokens >= CHUNK) return;
  shared.slice_loads.wait(chunk);
  clear_rows<128>(shared.stage(chunk).b, tokens, threadIdx.x % 128);
  for (int member = 0; member < work.members; ++member) clear_rows<128>(shared.stage(chunk).x[member], tokens, threadIdx.x % 128);
  fence_proxy_async();
}

template <class StepsOf>
__forceinline__ void produce(Shared& shared, const BlockWork& work, const Copies& copies, int warp, StepsOf steps_of) {
  // With a SPARE_STAGE a chunk's loads need not wait for its slot. With two and one slice, there are also the registers to
  // make each chunk's scores AHEAD, while the one before is masked.
  constexpr bool SPARE_STAGE = STAGES > SLOTS, AHEAD = OUTPUT && BLOCK_HEADS == 1 && STAGES > SLOTS + 1;
  const uint32_t chunks = work.chunks();
  Tabulator tabulator(shared, work, warp, steps_of);
  ProducerRole role(shared.pipeline);
  const auto in_one_thread = [&](auto issue) {
    if (warp == 0 && elect_one()) issue();
    __syncwarp();
  };
  // Once the consumers have left a chunk, its y goes out and its stage is filled again: x last, after y has been read.
  const auto retire = [&](uint32_t chunk) {
    role.acquire();
    in_one_thread([&] {
      if (chunk + STAGES < chunks) copies.load_group(chunk + STAGES);
      copies.store_outputs(chunk);
    });
  };
  const auto refill_slices = [&](uint32_t chunk) {
    in_one_thread([&] {
      if (chunk + STAGES >= chunks) return;
      if (OUTPUT) tma_store_wait_read<0>();
      copies.load_slices(chunk + STAGES);
    });
  };

  if (chunks == 0) return;
{% if OUTPUT %}
  Tile<CHUNK> next_scores;
  if (AHEAD) start_scores(next_scores, shared, 0, chunks);
{% endif %}
  tabulator.advance(0);
{% if OUTPUT %}
  if (AHEAD) Mma::wait(next_scores);
{% endif %}
#pragma unroll 1
  while (role.step < chunks) {
    const uint32_t chunk = role.step;
    if (!SPARE_STAGE && chunk >= SLOTS) retire(chunk - SLOTS), refill_slices(chunk - SLOTS);
{% if OUTPUT %}
    Tile<CHUNK> scores;
    if (AHEAD) scores = next_scores;
    else start_scores(scores, shared, chunk, chunks), Mma::wait(scores);
    named_barrier_sync(1, 128);  // the tables are filled
    clear_past_end(shared, work, chunk);
    if (AHEAD) start_scores(next_scores, shared, chunk + 1, chunks);
    if (SPARE_STAGE && chunk >= SLOTS) retire(chunk - SLOTS);
    mask_for_members(shared, chunk, scores, work.members, warp);
{% else %}
    shared.group_loads.wait(chunk);
    clear_past_end(shared, work, chunk);
    if (SPARE_STAGE && chunk >= SLOTS) retire(chunk - SLOTS);
{% endif %}
    role.commit();
    if (SPARE_STAGE && chunk >= SLOTS) refill_slices(chunk - SLOTS);
    tabulator.advance(chunk + 1);
{% if OUTPUT %}
    if (AHEAD) Mma::wait(next_scores);
{% endif %}
  }
  if (OUTPUT) role.drain([&](uint32_t chunk) { in_one_thread([&] { copies.store_outputs(chunk); }); });
}
