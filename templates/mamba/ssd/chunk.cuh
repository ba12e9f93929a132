{% include "mamba/ssd/pool.cuh" %}
{% if STREAM_K %}
{% include "lib/stream_k.cuh" %}
{% endif %}
// The chunked form of the recurrence. Within a chunk, let cumulative[i] be the sum of step * A over tokens 0 to i,
// carry[i] = exp(cumulative[i]) and weight[j] = exp(cumulative[last] - cumulative[j]) step[j]. Then
//
//   (1) masked[i][j] = (C[i] . B[j]) exp(cumulative[i] - cumulative[j]) step[j] for j <= i, and 0 otherwise
//   (2) y^T          = (state C^T) * carry + x^T masked^T + D x^T
//   (3) state        = state * carry[last] + (x^T * weight) B
//
// With y transposed, the state is only ever an accumulator or a left operand, so it never leaves the registers. A slice
// is up to 64 channels of a head, and each warp keeps 16 channels of one.
//
// A kernel without OUTPUT takes only (3), to summarise a piece of a sequence: its decay, and the state that it leaves
// from zero. Where seq_idx changes, a token's decay is zero; recurrent.cu.j2 then repairs what a NaN has crossed into.

constexpr int SLICES = (HEAD_DIM + 63) / 64;

// A sequence is cut into `pieces` equal runs of whole chunks, and a kernel takes the first `parts` runs of `part_pieces`.
struct Cut { uint32_t parts, part_pieces, pieces; };

struct StateArrays {
  float *final, *piece_states, *piece_decays;
};

// What one block scans, and where its states come from and go: a whole sequence, one part of a split one, or one side of
// a stream-K cut, whose state passes to the other side through `final_state`.
struct WorkItem {
  uint32_t slice_set, part;
  int64_t sequence;
  Span span;
  int64_t skipped;  // the sequence's tokens before the span
  Cut cut;
{% if STREAM_K %}
  StreamKItem stream_k;

  template <int CHUNK> static __forceinline__ WorkItem find(uint32_t slice_sets, const StreamKItem& item, int64_t length) {
    const Span span{item.job / slice_sets, item.first * CHUNK, min(item.end * CHUNK, uint32_t(length)) - item.first * CHUNK};
    return {item.job % slice_sets, 0, span.batch, span, span.start, Cut{1, 1, 1}, item};
  }
{% else %}

  // Each part of each sequence has `slice_sets` blocks. The last part may be short or empty.
  template <int CHUNK> static __forceinline__ WorkItem find(uint32_t slice_sets, Cut cut, const INDEX* cu_seqlens, int64_t length) {
    const uint32_t part = blockIdx.x / slice_sets % cut.parts;
    const int64_t sequence = blockIdx.x / slice_sets / cut.parts;
    Span span = sequence_span<{{ has_cu_seqlens }}>(cu_seqlens, sequence, length);
    int64_t skipped = 0;
    if (cut.pieces > 1) {
      const int64_t size = int64_t((uint32_t((span.length + CHUNK - 1) / CHUNK) + cut.pieces - 1) / cut.pieces * cut.part_pieces) * CHUNK;
      skipped = min(part * size, span.length);
      span = {span.batch, span.start + skipped, min(size, span.length - skipped)};
    }
    return {blockIdx.x % slice_sets, part, sequence, span, skipped, cut};
  }
{% endif %}

  // A warp's state before the first token: the initial state, carried through the summaries of the earlier pieces.
  // `index` counts heads over all sequences, and the block has `warps` warps that keep a state.
  template <bool ALIGNED>
  __forceinline__ Tile<WIDTH> enter(const InitialState& initial, const StateArrays& arrays, int head, int64_t index, int channel, int warps) const {
    Tile<WIDTH> state{};
{% if STREAM_K %}
    const float* handed_over = stream_k.acquire(warps, arrays.final);
    if (stream_k.second) return load_tile<WIDTH>(warp_state(handed_over, index, channel, ALIGNED));
{% endif %}
    if (OUTPUT && initial.exists()) state = load_tile<WIDTH>(warp_rows(initial.of(head, ALIGNED), channel));
    const int earlier_pieces = OUTPUT && SPLIT ? part * cut.part_pieces : 0;
#pragma unroll 1
    for (int piece = 0; piece < earlier_pieces; ++piece) {
      const int64_t summary = index * (cut.pieces - cut.part_pieces) + piece;
      const float decay = arrays.piece_decays[summary];
      const auto added = load_tile<WIDTH>(warp_state<const float>(arrays.piece_states, summary, channel, ALIGNED));
      for_places<WIDTH>([&](Place p) { state[p] = fmaf(state[p], decay, added[p]); });
    }
    return state;
  }

  // Stores a warp's state after the last token. A summary also has its piece's `decay`.
  template <bool ALIGNED>
  __forceinline__ void leave(const StateArrays& arrays, int64_t index, int channel, const Tile<WIDTH>& state, float decay) const {
    if constexpr (OUTPUT) {
      if (part == cut.parts - 1) store_tile(warp_state(arrays.final, index, channel, ALIGNED), state);
{% if STREAM_K %}
      stream_k.release();
{% endif %}
    } else {
      store_tile(warp_state(arrays.piece_states, index * cut.parts + part, channel, ALIGNED), state);
      if (channel == 0 && threadIdx.x % 32 == 0) arrays.piece_decays[index * cut.parts + part] = decay;
    }
  }
};

// D for a warp's 16 channels, from `channel` on.
__forceinline__ RowVector load_skip(const SKIP* head_D, int64_t stride, int channel) {
  return RowVector::of([&](Place p) { return {{ "float(head_D[min(channel + p.row, HEAD_DIM - 1) * stride])" if has_D and OUTPUT else "0.0f" }}; });
}
