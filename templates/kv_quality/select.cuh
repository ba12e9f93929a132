// Radix selection by one block. It needs order.cuh.

// A merit that exactly `k` candidates reach. `each(visit)` has the block's threads visit every candidate's merit once.
// A pass settles one more byte, and the search ends as soon as all that share the bytes so far are wanted.
template <class Each> __forceinline__ uint64_t merit_of_best(uint32_t k, Each each) {
  static_assert(THREADS == 256, "a thread clears one count");
  __shared__ __align__(16) uint32_t counts[256];
  const int lane = threadIdx.x % 32;
  uint64_t prefix = 0, settled = 0;
  for (int shift = 56;; shift -= 8) {
    counts[threadIdx.x] = 0;
    __syncthreads();
    each([&](uint64_t candidate) {
      if ((candidate & settled) == prefix) atomicAdd(&counts[candidate >> shift & 255], 1u);
    });
    __syncthreads();

    // Every warp finds the byte for itself: first which lane's eight counts hold the k-th best, then which of them.
    uint32_t mine = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) mine += counts[lane * 8 + i];
    uint32_t from_here_up = mine;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const uint32_t more = __shfl_down_sync(~0u, from_here_up, distance);
      if (lane + distance < 32) from_here_up += more;
    }
    const int holder = 31 - __clz(__ballot_sync(~0u, from_here_up >= k));
    k -= __shfl_sync(~0u, from_here_up - mine, holder);
    int byte = holder * 8 + 7;
    while (counts[byte] < k) k -= counts[byte--];
    const bool done = counts[byte] == k;
    prefix |= uint64_t(byte) << shift;
    settled |= uint64_t(255) << shift;
    __syncthreads();
    if (done) return prefix;
  }
}

// A merit that exactly the `k` best logits of a row reach. They lie in the `k` runs with the best peaks, so only those
// runs are read.
__forceinline__ uint64_t top_k_cutoff(const float* logits, uint32_t tokens, const uint32_t* peaks, uint32_t runs, uint32_t k) {
  if (k >= tokens) return 0;
  const uint64_t run_cutoff = k >= runs ? 0 : merit_of_best(k, [&](auto visit) {
#pragma unroll 4
    for (uint32_t run = threadIdx.x; run < runs; run += THREADS) visit(merit(peaks[run], run));
  });
  constexpr int WARPS = THREADS / 32;
  const uint32_t lane = threadIdx.x % 32;
  const uint64_t cutoff = merit_of_best(k, [&](auto visit) {
    for (uint32_t first = threadIdx.x / 32; first < runs; first += THREADS) {
      const uint32_t run = first + lane * WARPS;
      uint32_t chosen = __ballot_sync(~0u, run < runs && merit(peaks[run], run) >= run_cutoff);
      for (; chosen; chosen &= chosen - 1) {
        const uint32_t start = (first + (__ffs(chosen) - 1) * WARPS) * RUN + lane;
        float run_logits[RUN / 32];
#pragma unroll
        for (int i = 0; i < RUN / 32; ++i) run_logits[i] = start + 32 * i < tokens ? logits[start + 32 * i] : 0.0f;
#pragma unroll
        for (int i = 0; i < RUN / 32; ++i)
          if (start + 32 * i < tokens) visit(merit(ordered(run_logits[i]), start + 32 * i));
      }
    }
  });
  // A search that ends early may leave the cutoff below the peak of a run that it never read. The runs' own cutoff
  // keeps those out, once it names the last token of its run in place of the run.
  return max(cutoff, merit(run_cutoff >> 32, ~uint32_t(run_cutoff) * RUN + (RUN - 1)));
}
