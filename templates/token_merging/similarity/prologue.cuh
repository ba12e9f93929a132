{% if OVERLAPPED %}
{% include "lib/handoff.cuh" %}
{% include "token_merging/similarity/tokens.cuh" %}
// Prepares tokens on the warps that the matmuls leave idle, ahead of them, which hides a pass over memory.
//
// Warps claim batches of tokens in order, from a counter. So a block only ever waits for tokens that a running warp
// holds, or that its own warps will claim: it needs no other block to be resident.
struct Prologue {
  static constexpr int BATCH = 32 / LANES;
  Tokens tokens;
  uint32_t* progress;  // the batches finished in each matrix; then the batches claimed in all
  int matrices, count, head;  // `count` tokens in each matrix; the first `head` matrices are ready from the start

  __forceinline__ uint32_t batches() const { return (count + BATCH - 1) / BATCH; }

  __forceinline__ void await(int matrix) const {
    if (matrix < head) return;
    while (load_acquire(progress + matrix) < (tokens.needed(matrix) + BATCH - 1) / BATCH) {}
    if constexpr (PACKED) fence_proxy_async_global();
  }

  __forceinline__ void work() const {
    const int lane = threadIdx.x % 32;
    const auto claim = [&] { return lane == 0 ? atomicAdd(progress + matrices, 1u) : 0u; };
    for (uint32_t next = claim();;) {
      const uint32_t batch = __shfl_sync(~0u, next, 0);
      const int matrix = head + batch / batches(), token = batch % batches() * BATCH + lane / LANES;
      if (matrix >= matrices) return;
      const bool is_padding = PADDED && batch % batches() * BATCH >= tokens.needed(matrix);
      if (is_padding && lane == 0) atomicMax(progress + matrices, (matrix - head + 1) * batches());  // on to the next matrix
      next = claim();
      if (is_padding) continue;
      tokens.prepare<LANES, 6>(int64_t(matrix) * count + token, token < count);
      __syncwarp();
      if (lane == 0) add_release(progress + matrix, 1u);
    }
  }
};

#define PROLOGUE Prologue{TOKENS, reinterpret_cast<uint32_t*>(progress), int(MATRICES), int(N), int(HEAD)}
{% else %}
#define PROLOGUE NoPrologue{}
{% endif %}
