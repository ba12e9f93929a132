{% include "mamba/ssd/tokens.cuh" %}
// The gradients of the chunked form (ssd/chunk.cuh). For one head and one chunk, let H be the state that enters it, G
// the gradient of the state that leaves it, and dy the gradient of the ungated y. With cumulative[i] the sum of the log
// decays of tokens 0 to i,
//
//   carry[i] = exp(cumulative[i]),  remain[j] = exp(cumulative[last] - cumulative[j]),
//   decay[j][i] = exp(cumulative[i] - cumulative[j]) for j <= i, and 0 otherwise
//
//   G before   = G * carry[last] + (dy^T * carry) C                 states.cuh, which also makes H again
//   u          = remain * (B G^T) + ((B C^T) * decay) dy            gradients.cu.j2, as are the next four
//   dx         = step * u + D dy
//   dscores    = the sum over a group's heads of step * (x dy^T) * decay
//   dB         = dscores C   + the sum over those heads of (remain * step * x) G
//   dC         = dscores^T B + the sum over those heads of (carry * dy) H
//
// A step has the gradient x . u as a factor of x, and A times that of its log decay. The gradient of token k's log decay
// is the sum of the terms that pass through it, from a token before k (or H) to a token from k on (or G):
//
//   the sum over j < k <= i of  pair[j][i] = step[j] (x[j] . dy[i]) (B[j] . C[i]) decay[j][i]
//   + the sum over k <= i of  carry[i] dy[i] . H C[i]  +  the sum over j < k of  step[j] remain[j] x[j] . G B[j]
//   + carry[last] <G, H>                                            step_gradients.cu.j2 takes these running sums

// Each sequence is cut into chunks of CHUNK tokens, and each chunk has a slot in the scratch arrays. Packed sequences
// leave a few slots empty, so that a slot's number needs no running count of chunks.
template <bool PACKED> __forceinline__ int64_t first_slot(const Span& whole, int64_t sequence) {
  return PACKED ? whole.start / CHUNK + sequence : sequence * ((whole.length + CHUNK - 1) / CHUNK);
}

// The tokens in a slot, perhaps none.
template <bool PACKED> __forceinline__ Span slot_span(const INDEX* cu_seqlens, uint32_t slot, int64_t sequences, int64_t length) {
  int64_t sequence = PACKED ? 0 : slot / uint32_t((length + CHUNK - 1) / CHUNK);
  for (int64_t end = sequences; PACKED && end - sequence > 1;) {
    const int64_t middle = (sequence + end) / 2;
    if (boundary(cu_seqlens, middle, length) / CHUNK + middle <= slot) sequence = middle;
    else end = middle;
  }
  const Span whole = sequence_span<PACKED>(cu_seqlens, sequence, length);
  const int64_t skipped = (slot - first_slot<PACKED>(whole, sequence)) * CHUNK;
  if (skipped < 0 || skipped >= whole.length) return {0, 0, 0};
  return {whole.batch, whole.start + skipped, min(whole.length - skipped, int64_t(CHUNK))};
}

// One head's scalars in one chunk. Tokens past its end have a step and a log decay of zero.
struct alignas(16) StepTable {
  float step[CHUNK];
  float cumulative[CHUNK];  // in powers of two
{% if T == "f32" %}
  float residue[CHUNK];     // what rounding `cumulative` left out
{% endif %}

  // The log decay from after token `from` to after token `to`.
  __forceinline__ float between(int from, int to) const {
    return cumulative[to] - cumulative[from]{{ " + (residue[to] - residue[from])" if T == "f32" else "" }};
  }

  // The decays from the 16 tokens at `from`, as rows, to the COLUMNS tokens at `to`. They are not masked.
  template <int COLUMNS> __forceinline__ Tile<COLUMNS> decays(int from, int to) const {
    if (sizeof(T) == 4) return Tile<COLUMNS>::of([&](Place p) { return fast_exp2(between(from + p.row, to + p.column)); });
    const auto start = RowVector::load(cumulative + from);
    const auto end = ColumnVector<COLUMNS>::load(cumulative + to);
    return Tile<COLUMNS>::of([&](Place p) { return fast_exp2(end[p] - start[p]); });
  }

  __forceinline__ float carry(int token) const { return fast_exp2(cumulative[token]); }
  __forceinline__ float remain(int token) const { return fast_exp2(between(token, CHUNK - 1)); }

  // A token's weight in the next H or, in reverse, in the G before.
  __forceinline__ float weight(int token, bool reverse) const { return reverse ? carry(token) : remain(token) * step[token]; }
};

__forceinline__ float sum_of_lanes_before(float value) {
  const float others = __shfl_up_sync(~0u, warp_prefix_sum(value), 1);
  return threadIdx.x % 32 ? others : 0.0f;
}

// One head's terms in the gradients of one chunk's steps.
struct alignas(16) StepTerms {
  float direct[CHUNK];   // x . u
  float earlier[CHUNK];  // belongs to the log decays of this token and those before it
  float later[CHUNK];    // belongs to the log decays of the tokens after this one
};

// grad_D is the sum of x * dy. With z, gate.cu.j2 takes it instead of the chunks' kernels, whose dy is rounded.
constexpr bool SUMS_SKIPS = {{ has_grad_D and not has_z }};

// A block of the state: CHANNELS of a head's channels by WIDTH of the state's columns. The layout is the same in the
// scratch array as in shared memory, and a register of a warp's tile is one line of it.
using StateTile = SwizzledTile<T, CHANNELS, WIDTH, 16>;
constexpr int SLICES = (HEAD_DIM + CHANNELS - 1) / CHANNELS, PASSES = (STATE_DIM + WIDTH - 1) / WIDTH;

template <int ROWS, int COLUMNS>
using TokenTile = SwizzledTile<T, ROWS, COLUMNS, COLUMNS * sizeof(T) < 128 ? COLUMNS * sizeof(T) : 128>;

// THREADS threads start to copy a struct to shared memory.
template <int THREADS, class Struct> __forceinline__ void copy_struct_async(Struct& target, const Struct* source, uint32_t thread) {
#pragma unroll
  for (uint32_t first = 0; first < sizeof(Struct) / 16; first += THREADS) {
    if (first + THREADS <= sizeof(Struct) / 16 || first + thread < sizeof(Struct) / 16)
      copy_async<16>(reinterpret_cast<uint4*>(&target) + first + thread, reinterpret_cast<const uint4*>(source) + first + thread);
  }
}
