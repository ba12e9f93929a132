// Barriers in shared memory, a pipeline made of them, and producer and consumer roles. sm_90; setmaxnreg needs sm_90a.

// Makes this thread's ordinary writes to shared memory visible to TMA and wgmma. Every thread that wrote calls it,
// before the barrier that hands the data over.
__forceinline__ void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A phase ends when `arrivals` arrivals and all the bytes announced have come; then the next begins.
struct Mbarrier {
  uint64_t state;

  // One thread calls it; a __syncthreads() follows before anyone uses the barrier.
  __forceinline__ void init(uint32_t arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(shared_address(this)), "r"(arrivals) : "memory");
    fence_proxy_async();
  }

  __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(shared_address(this)) : "memory");
  }

  // Announces bytes that copies will deliver in this phase.
  __forceinline__ void expect_tx(uint32_t bytes) {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;"
                 :: "r"(shared_address(this)), "r"(bytes) : "memory");
  }

  __forceinline__ void arrive_expect_tx(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :: "r"(shared_address(this)), "r"(bytes) : "memory");
  }

  // Whether the latest phase of this parity has ended. Phases count from 0; on a new barrier parity 1 passes.
  __forceinline__ bool try_wait(uint32_t parity) {
    uint32_t ended;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(ended) : "r"(shared_address(this)), "r"(parity) : "memory");
    return ended;
  }

  __forceinline__ void wait(uint32_t parity) {
    while (!try_wait(parity)) {}
  }
};

// True in one lane of the warp, always the same one. All 32 lanes call it.
__forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// A ring of DEPTH buffers between a producer and consumer warps. Each side counts its own steps 0, 1, 2, ... through
// the whole kernel, and step s uses buffer stage(s).
//
//   producer (one thread)                                  consumer (whole warps)
//   Mbarrier& full = pipeline.acquire(s, sizeof(tile));    pipeline.wait(s);
//   tma_load(tiles[pipeline.stage(s)], map, full, i, j);   ... read tiles[pipeline.stage(s)] ...
//                                                          pipeline.release(s);
template <int DEPTH>
struct Pipeline {
  Mbarrier full[DEPTH], empty[DEPTH];

  static __forceinline__ constexpr uint32_t stage(uint32_t step) { return step % DEPTH; }

  // One thread calls it; a __syncthreads() follows. `producers` is the number of arrivals that fill a stage.
  __forceinline__ void init(uint32_t consumer_warps, uint32_t producers = 1) {
    for (int i = 0; i < DEPTH; ++i) {
      full[i].init(producers);
      empty[i].init(consumer_warps);
    }
  }

  // Waits until the consumers have left the stage. The caller fills it, then arrives on the barrier returned.
  __forceinline__ Mbarrier& acquire(uint32_t step) {
    empty[stage(step)].wait((step / DEPTH + 1) % 2);
    return full[stage(step)];
  }

  // The same for a stage that copies of `bytes` bytes in all will fill; this call arrives.
  __forceinline__ Mbarrier& acquire(uint32_t step, uint32_t bytes) {
    Mbarrier& barrier = acquire(step);
    barrier.arrive_expect_tx(bytes);
    return barrier;
  }

  __forceinline__ void wait(uint32_t step) { full[stage(step)].wait(step / DEPTH % 2); }

  // All lanes of each consumer warp call it, once the warp's loads and products from the stage have finished. The fence
  // keeps the TMA load that refills the stage behind the warp's ordinary loads, which the barrier alone does not.
  __forceinline__ void release(uint32_t step) {
    fence_proxy_async();
    release_after_wgmma(step);
  }

  // The same for a stage that only wgmma has read. That is in the async proxy, as TMA is, so it needs no fence.
  __forceinline__ void release_after_wgmma(uint32_t step) {
    __syncwarp();
    if (elect_one()) empty[stage(step)].arrive();
  }
};

// Barriers among `threads` threads in whole warps. `id` is 1 to 15: __syncthreads() uses 0.
__forceinline__ void named_barrier_sync(uint32_t id, uint32_t threads) {
  asm volatile("bar.sync %0, %1;" :: "r"(id), "r"(threads) : "memory");
}

__forceinline__ void named_barrier_arrive(uint32_t id, uint32_t threads) {
  asm volatile("bar.arrive %0, %1;" :: "r"(id), "r"(threads) : "memory");
}

// A barrier for the whole block that, unlike __syncthreads(), its warps may reach at different places in the code.
__forceinline__ void sync_across_roles() { asm volatile("barrier.sync 0;" ::: "memory"); }

// threadIdx.x / 128. The shuffle tells the compiler that the warp agrees, so descriptors stay in uniform registers.
__forceinline__ int warpgroup_index() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }

// Set a whole warpgroup's registers per thread: a multiple of 8 from 24 to 256. The producer shrinks and consumers grow,
// within the block's total, each at the top of its branch of one if/else. The kernel needs launch bounds of one block.
template <int REGISTERS>
__forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(REGISTERS));
}

template <int REGISTERS>
__forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(REGISTERS));
}
