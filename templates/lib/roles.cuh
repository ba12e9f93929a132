{% include "lib/mbarrier.cuh" %}
// Warp specialisation (sm_90a): a producer warpgroup and consumer warpgroups, joined by a Pipeline. Each side holds a
// role, which counts its steps, so that no kernel tracks a stage or a parity.
//
//   split_roles<2>([&] { for (ProducerRole role(pipeline); role.step < steps; role.commit()) fill(tiles[role.acquire()]); },
//                  [&](int consumer) { for (ConsumerRole role(pipeline); role.step < steps; role.release()) use(tiles[role.wait()]); });
//
// Every thread that holds a role arrives for itself, so start the pipeline with init(consumer threads, producer threads).

template <int DEPTH> struct ProducerRole {
  Pipeline<DEPTH>& pipeline;
  uint32_t step = 0;

  __forceinline__ explicit ProducerRole(Pipeline<DEPTH>& pipeline) : pipeline(pipeline) {}
  __forceinline__ uint32_t stage() const { return pipeline.stage(step); }

  // Waits until the consumers have released step - DEPTH, and returns the stage to fill.
  __forceinline__ uint32_t acquire() {
    pipeline.acquire(step);
    return stage();
  }

  // Announces the bytes that TMA will bring to the stage, and returns the barrier for its copies.
  __forceinline__ Mbarrier& expect(uint32_t bytes) {
    pipeline.full[stage()].expect_tx(bytes);
    return pipeline.full[stage()];
  }

  // Hands the stage to the consumers, and moves on. If wgmma will read ordinary writes, fence_proxy_async() comes first.
  __forceinline__ void commit() { pipeline.full[stage()].arrive(), ++step; }

  // After the last commit: calls visit(step) for each of the last DEPTH steps, once the consumers have released it.
  template <class Visit> __forceinline__ void drain(Visit visit) {
#pragma unroll 1
    for (uint32_t last = max(step, DEPTH) - DEPTH; last < step; ++last) pipeline.acquire(last + DEPTH), visit(last);
  }
};

template <int DEPTH> struct ConsumerRole {
  Pipeline<DEPTH>& pipeline;
  uint32_t step = 0;

  __forceinline__ explicit ConsumerRole(Pipeline<DEPTH>& pipeline) : pipeline(pipeline) {}
  __forceinline__ uint32_t stage() const { return pipeline.stage(step); }

  // Waits until the stage of this step, or of one `ahead` of it, is full. Returns that stage.
  __forceinline__ uint32_t wait(uint32_t ahead = 0) {
    pipeline.wait(step + ahead);
    return pipeline.stage(step + ahead);
  }

  // Gives the stage back, once this thread's loads and matmuls from it have finished, and moves on. Its fence orders the
  // thread's ordinary accesses before the producer's next TMA copy, into the stage or out of it.
  __forceinline__ void release() {
    fence_proxy_async();
    pipeline.empty[stage()].arrive();
    ++step;
  }
};

// Warpgroups 0 to CONSUMERS - 1 call consume(their index), and the next one calls produce(). If numbers of registers
// are given, each warpgroup first takes that many for each thread, as shrink_registers() describes.
template <int CONSUMERS, int PRODUCER_REGISTERS = 0, int CONSUMER_REGISTERS = 0, class Produce, class Consume>
__forceinline__ void split_roles(Produce produce, Consume consume) {
  const int index = warpgroup_index();
  if (index == CONSUMERS) {
    if constexpr (PRODUCER_REGISTERS > 0) shrink_registers<PRODUCER_REGISTERS>();
    produce();
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) grow_registers<CONSUMER_REGISTERS>();
    consume(index);
  }
}
