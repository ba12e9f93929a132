{% include "lib/reduce.cuh" %}
{% include "mamba/ssd/tokens.cuh" %}
// Where a scan's states come from, and its checkpoints. A scan's own kernel only reads the pool: store.cu.j2 then
// writes it, so no block can overwrite a state that another has yet to read.

{% if POOLED %}
constexpr const INDEX* seq_idx = nullptr;  // ssd_prefill has no such argument

{% endif %}
// A slot as a row of the pool, or -1 for padding.
__forceinline__ int64_t pool_row(int64_t slot, int64_t pad_slot, int64_t rows) {
  return slot == pad_slot || slot < 0 || slot >= rows ? -1 : slot;
}

// One sequence's row of `initial_state` or of the pool.
struct InitialState {
  const STATE* data;
  int64_t row;  // -1 if it starts from zeros
  int64_t row_stride, head_stride, channel_stride;

  __forceinline__ bool exists() const { return {{ "row >= 0" if POOLED else has_initial_state }}; }
  __forceinline__ GlobalMatrix<const STATE> of(int head, bool aligned) const {
    return {data + row * row_stride + head * head_stride, channel_stride, HEAD_DIM, STATE_DIM, aligned};
  }
};

// For a checkpoint, the scan keeps the state at the last multiple of this many tokens, and store.cu.j2 takes it on.
constexpr int CHECKPOINT_GRAIN = 64;

// One sequence's checkpoints, in any order, as a block sees them whose span starts `skipped` tokens into the sequence.
struct Checkpoints {
  const INDEX* offsets;
  int count;
  int64_t skipped;
  float* states;       // the first checkpoint's
  int64_t state_size;  // of all heads
  uint32_t next_chunk = 0;

  // A whole warp calls this before each chunk of CHUNK tokens. It calls keep(states) for each checkpoint that is due.
  template <int CHUNK, class Keep> __forceinline__ void before(uint32_t chunk, Keep keep) {
{% if CHECKPOINTED %}
    if (chunk != next_chunk) return;
    constexpr uint32_t NEVER = ~0u;
    uint32_t next = NEVER;
#pragma unroll 1
    for (int first = 0; first < count; first += 32) {
      const int64_t offset = first + threadIdx.x % 32 < count ? offsets[first + threadIdx.x % 32] : 0;
      const int64_t token = min(offset, int64_t(INT_MAX)) / CHECKPOINT_GRAIN * CHECKPOINT_GRAIN;
      const uint32_t own = offset > 0 && token >= skipped ? (token - skipped) / CHUNK : NEVER;
#pragma unroll 1
      for (uint32_t due = __ballot_sync(~0u, own == chunk); due; due &= due - 1) keep(states + (first + __ffs(due) - 1) * state_size);
      if (own > chunk) next = min(next, own);
    }
    next_chunk = warp_reduce(next, Min());
{% endif %}
  }
};
