{% include "mamba/ssd_backward/gradients_shared.cuh" %}
// How gradients.cu.j2 moves its tiles: by TMA on Hopper, otherwise by cp.async. x and dy have two stages. H and G have
// one, which is refilled while a slice's pieces are worked on. For each pass, in this order:
//
//   begin()               all threads; after the barrier that follows, B, C and the first slice have landed
//   open(slice)           the loaders, as a slice starts
//   refill(slice)         the loaders, once H and G are free
//   close(slice)          all threads, with dx in place of x; after the barrier that follows, the next slice has landed
//   flush(), end()        all threads, after the last slice and after the pass

// A block's share of the work, and where its tables and states are.
struct ChunkWork {
  Span span;
  int group, pass, row;  // `row` is the warp's first token
  uint32_t first, end;   // slices
  const StepTable* tables;
  const StateTile *h, *g;

  __forceinline__ int head(uint32_t slice) const { return slice / SLICES; }
  __forceinline__ int channel(uint32_t slice) const { return slice % SLICES * CHANNELS; }

  // A slice's part of an array shaped as x, from token `down` on.
  template <class Array> __forceinline__ auto part(Array array, uint32_t slice, int down, bool aligned) const {
    return array.matrix(span, head(slice), aligned).moved(down, channel(slice));
  }
};

{% if WGMMA %}
{% include "lib/tma.cuh" %}
struct Copies {
  Shared& shared;
  const ChunkWork& work;
  TokenArray<T, HEAD_DIM> dx;
  const TensorMap &x_map, &dy_map, &b_map, &c_map, &dx_map;

  __forceinline__ void begin() {
    if (work.pass == 0 && threadIdx.x == 0) shared.landed.init(1);
    __syncthreads();
    in_one_thread([&] {
      shared.landed.expect_tx(2 * sizeof(shared.b));
      tma_load(shared.b, b_map, shared.landed, work.span.batch, work.span.start, work.group, work.pass * WIDTH);
      tma_load(shared.c, c_map, shared.landed, work.span.batch, work.span.start, work.group, work.pass * WIDTH);
      load_early(work.first), load_late(work.first);
    });
    await(work.first);
  }

  // x comes late, since its tile holds the dx of the slice before until that has gone out.
  __forceinline__ void open(uint32_t slice) {
    in_one_thread([&] {
      if (slice > work.first) store(slice - 1);
      if (slice + 1 < work.end) load_early(slice + 1);
    });
    // An earlier pass's dx is about to be read and added to.
    const int token = threadIdx.x % LOADERS;
    if (work.pass > 0 && token < work.span.length) prefetch_l2(work.part(dx, slice, token, true).data);
  }
  __forceinline__ void refill(uint32_t slice) {
    in_one_thread([&] { if (slice + 1 < work.end) tma_store_wait_read<0>(), load_late(slice + 1); });
  }
  __forceinline__ void close(uint32_t slice) {
    if (!stores_by_tma()) store_rows<CHANNELS>(work.part(dx, slice, work.row, true), tile_view(shared.stages[slice % 2].x, work.row), work.pass > 0);
    fence_proxy_async();
    if (slice + 1 < work.end) await(slice + 1);
  }
  __forceinline__ void flush() { in_one_thread([&] { store(work.end - 1); }); }
  __forceinline__ void end() {
    in_one_thread([&] { work.pass + 1 < PASSES ? tma_store_wait<0>() : tma_store_wait_read<0>(); });
    if (PASSES > 1) fence_proxy_async();
  }

 private:
  // A short chunk's tiles reach into the next packed sequence.
  __forceinline__ bool overreaches() const { return {{ has_cu_seqlens }} && work.span.length < CHUNK; }
  __forceinline__ bool stores_by_tma() const { return work.pass == 0 && !overreaches(); }

  template <class Issue> __forceinline__ void in_one_thread(Issue issue) const {
    if (work.row == CHUNK / 2 && elect_one()) issue();
    __syncwarp();
  }
  __forceinline__ void load_early(uint32_t slice) {
    shared.landed.expect_tx(sizeof(Stage::dy) + sizeof(StepTable));
    tma_load(shared.stages[slice % 2].dy, dy_map, shared.landed, work.span.batch, work.span.start, work.head(slice), work.channel(slice));
    bulk_load(&shared.tables[slice % 2], work.tables + work.head(slice), sizeof(StepTable), shared.landed);
  }
  __forceinline__ void load_late(uint32_t slice) {
    shared.landed.arrive_expect_tx(sizeof(Stage::x) + 2 * sizeof(StateTile));
    tma_load(shared.stages[slice % 2].x, x_map, shared.landed, work.span.batch, work.span.start, work.head(slice), work.channel(slice));
    bulk_load(&shared.h, work.h + slice * PASSES + work.pass, sizeof(StateTile), shared.landed);
    bulk_load(&shared.g, work.g + slice * PASSES + work.pass, sizeof(StateTile), shared.landed);
  }
  __forceinline__ void store(uint32_t slice) {
    if (!stores_by_tma()) return;
    tma_store(dx_map, shared.stages[slice % 2].x, work.span.batch, work.span.start, work.head(slice), work.channel(slice));
    tma_store_commit();
  }
  __forceinline__ void await(uint32_t slice) {
    shared.landed.wait((work.pass * (work.end - work.first) + slice - work.first) % 2);
    if (!overreaches()) return;
    const auto clear = [&](auto& tile) { clear_rows<THREADS>(tile, work.span.length, threadIdx.x); };
    clear(shared.stages[slice % 2].x), clear(shared.stages[slice % 2].dy);
    if (slice == work.first) clear(shared.b), clear(shared.c);
    fence_proxy_async();
  }
};
{% else %}
struct Copies {
  Shared& shared;
  const ChunkWork& work;
  TokenArray<T, HEAD_DIM> dx;
  TokenArray<const T, HEAD_DIM> x, dy;
  TokenArray<const T, STATE_DIM> b, c;
  bool aligned;

  __forceinline__ void begin() {
    if (work.pass > 0) __syncthreads();
    copy_tile_async<THREADS>(shared.b, b.matrix(work.span, work.group, aligned).moved(0, work.pass * WIDTH), threadIdx.x);
    copy_tile_async<THREADS>(shared.c, c.matrix(work.span, work.group, aligned).moved(0, work.pass * WIDTH), threadIdx.x);
    if (is_loader(work.row)) open(work.first - 1), refill(work.first - 1);
    copy_async_commit(), copy_async_wait<0>();
  }
  __forceinline__ void open(uint32_t slice) {
    const uint32_t next = slice + 1, thread = threadIdx.x % LOADERS;
    if (next == work.end) return;
    copy_tile_async<LOADERS>(shared.stages[next % 2].x, work.part(x, next, 0, aligned), thread);
    copy_tile_async<LOADERS>(shared.stages[next % 2].dy, work.part(dy, next, 0, aligned), thread);
    copy_struct_async<LOADERS>(shared.tables[next % 2], work.tables + work.head(next), thread);
  }
  __forceinline__ void refill(uint32_t slice) {
    const uint32_t next = slice + 1, thread = threadIdx.x % LOADERS;
    if (next == work.end) return;
    copy_struct_async<LOADERS>(shared.h, work.h + next * PASSES + work.pass, thread);
    copy_struct_async<LOADERS>(shared.g, work.g + next * PASSES + work.pass, thread);
  }
  __forceinline__ void close(uint32_t slice) {
    store_rows<CHANNELS>(work.part(dx, slice, work.row, aligned), tile_view(shared.stages[slice % 2].x, work.row), work.pass > 0);
    copy_async_commit(), copy_async_wait<0>();
  }
  __forceinline__ void flush() {}
  __forceinline__ void end() {}
};
{% endif %}
