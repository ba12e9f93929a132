{% include "lib/handoff.cuh" %}
{% include "token_merging/entropy_backward/weigh_wgmma.cuh" %}
// The two passes for sm_90a. The producer waits between them until the weights are written.
struct Passes {
  Gram& gram;
  const TensorMap& tokens_map;
  WeightImage* images;
  const int width;
  Mbarrier& written = spare_workspace<Mbarrier>(gram);
  uint32_t chunks = 0;

  // The two groups call consume(strip) for each of this block's strips.
  template <class Scheduler, class Consume> __forceinline__ void run(const Scheduler& scheduler, Consume consume) {
    if (threadIdx.x == 2 * GROUP_THREADS) gram.shared.pipeline.init(8), written.init(2 * GROUP_THREADS);
    __syncthreads();
    if (gram.group == 2) {
      shrink_registers<40>();
      if (threadIdx.x == 2 * GROUP_THREADS) scheduler([&](const GramTile& strip) { produce(strip); });
    } else {
      grow_registers<232>();
      scheduler(consume);
    }
  }

  __forceinline__ void produce(GramTile tile) {
    for (int first = 0; first < tile.length && tile.row < tile.length; first += CHUNK) {
      const int end = min(first + CHUNK, tile.length);
      for (tile.column = first; tile.column < end; tile.column += WIDTH) gram.load(tile);
      written.wait(chunks++ % 2);
      for (tile.column = 0; tile.column < width; tile.column += WIDTH) load_weighing(gram, images, tokens_map, tile, first, end);
    }
  }

  __forceinline__ void publish_weights() {
    fence_proxy_async_global();
    written.arrive();
  }

  __forceinline__ void weigh(Tile<WIDTH>& d, const GramTile&, int first, int end) { weigh_tokens(gram, d, first, end); }
};
