{% include "mamba/ssd_backward/chunk.cuh" %}
// What both kernels share that write H and G for every chunk. The two are the same recurrence,
//
//   state = state * carry[last] + (values^T * weight) keys
//
// H runs forward from the initial state, with x as values, B as keys, and weight = remain * step. G runs in reverse from
// the final state's gradient, with dy as values, C as keys, and weight = carry. A 16-bit left operand goes in as a high
// and a low part: the stored states then have one rounding only, which correction.cuh makes up for in grad_A.

// A block takes BLOCK_SLICES slices that share their keys through one sequence, in one direction and one pass.
struct StateJob {
  int64_t sequence, slot;
  Span span;
  int heads, group, pass, first_slice, members, chunks;
  bool reverse;

  __forceinline__ StateJob(const INDEX* cu_seqlens, int64_t length, uint32_t heads, uint32_t groups) : heads(heads) {
    const uint32_t group_slices = heads / groups * SLICES, group_blocks = (group_slices + BLOCK_SLICES - 1) / BLOCK_SLICES;
    const uint32_t skipped = blockIdx.x / PASSES % group_blocks * BLOCK_SLICES, job = blockIdx.x / PASSES / group_blocks;
    pass = blockIdx.x % PASSES, group = job % groups, reverse = job / groups % 2, sequence = job / groups / 2;
    first_slice = group * group_slices + skipped, members = min(group_slices - skipped, BLOCK_SLICES);
    span = sequence_span<{{ has_cu_seqlens }}>(cu_seqlens, sequence, length);
    slot = first_slot<{{ has_cu_seqlens }}>(span, sequence), chunks = (span.length + CHUNK - 1) / CHUNK;
  }

  // The state after the last chunk is needed only as the initial state's gradient.
  __forceinline__ int updates() const { return max(chunks - !(reverse && has_grad_initial_state), 0); }
  // For each chunk a block loads, with CORRECTS, the opposite direction's values and keys, and then its own for the update.
  __forceinline__ int chunk_loads() const { return CORRECTS * chunks + updates(); }
  __forceinline__ int chunk(int turn) const { return reverse ? chunks - 1 - turn : turn; }
  __forceinline__ int head(int member) const { return (first_slice + member) / SLICES; }
  __forceinline__ int channel(int member) const { return (first_slice + member) % SLICES * CHANNELS; }

  __forceinline__ const StepTable* table(const float* tables, int turn, int member) const {
    return reinterpret_cast<const StepTable*>(tables) + (slot + chunk(turn)) * heads + head(member);
  }
  __forceinline__ StateTile* stored(T* states, T* state_gradients, int turn, int member) const {
    return reinterpret_cast<StateTile*>(reverse ? state_gradients : states) + ((slot + chunk(turn)) * heads * SLICES + first_slice + member) * PASSES + pass;
  }

  // The part of an f32 array of states that a warp has, whose first row in the slice is `row`.
  template <class Element> __forceinline__ GlobalMatrix<Element> own_part(Element* states, int member, int row) const {
    return head_state(states, sequence * heads + head(member)).moved(channel(member) + row, pass * WIDTH);
  }

  // Where H or G starts from: the initial state, or the final state's gradient.
  static __forceinline__ bool has_first_state(bool of_g) { return of_g ? {{ has_grad_final_state }} : {{ has_initial_state }}; }
  template <class Element>
  __forceinline__ Tile<WIDTH> first_state(bool of_g, const Element* initial_state, const float* grad_final_state, int member, int row) const {
    if (!has_first_state(of_g)) return {};
    if constexpr (is_same<Element, float>) return load_tile<WIDTH>(own_part(of_g ? grad_final_state : initial_state, member, row));
    else return of_g ? load_tile<WIDTH>(own_part(grad_final_state, member, row)) : load_tile<WIDTH>(own_part(initial_state, member, row));
  }
};
