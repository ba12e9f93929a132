{% include "lib/async_copy.cuh" %}
{% include "mamba/conv/filter.cuh" %}
// Where sequences start and end, however the call marks them. Whole warps call these, with the same arguments.

struct Sequence {
  int start, end;  // in its row. Either may be cut short, but never within HISTORY of the tokens asked about
  int64_t state;   // its place among the initial and final states
  bool is_padding, has_initial, has_final;
};

struct Row {
  const INDEX *cu_seqlens, *seq_idx;
  int64_t batch, sequences;
  int length;

{% if has_cu_seqlens %}
  // Offsets are clamped, so that no value in cu_seqlens leads out of bounds.
  __forceinline__ int boundary(int64_t i) const { return min(max(int64_t(cu_seqlens[i]), int64_t(0)), int64_t(length)); }

  __forceinline__ Sequence numbered(int64_t i) const { return {boundary(i), max(boundary(i), boundary(i + 1)), i, false, true, true}; }

  // The sequence that holds `token`, as far as it matters to the tokens from there to `limit`.
  __forceinline__ Sequence at(int token, int limit) const {
    int64_t passed = 0;  // how many boundaries lie at or before the token: each round narrows it by a factor of 32
    for (int64_t unknown = sequences + 1; unknown > 0;) {
      const int64_t step = (unknown + 31) / 32, probe = (threadIdx.x % 32 + 1) * step - 1;
      const int64_t skipped = step * __popc(__ballot_sync(0xffffffffu, probe < unknown && boundary(passed + probe) <= token));
      passed += skipped, unknown = min(step - 1, unknown - skipped);
    }
    if (passed > sequences) return {token, length, 0, true, false, false};
    const int end = max(boundary(passed), token + 1);
    if (passed == 0) return {token, end, 0, true, false, false};
    return {min(boundary(passed - 1), token), end, passed - 1, false, true, true};
  }
{% elif has_seq_idx %}
  __forceinline__ Sequence at(int token, int limit) const {
    const INDEX* numbers = seq_idx + batch * length;
    const INDEX number = numbers[token];
    const int lane = threadIdx.x % 32, reach = min(limit + HISTORY, length);
    // A bit for each of 32 tokens, set where the token is not of this sequence.
    const auto others = [&](int first) {
      const int t = first + lane;
      return __ballot_sync(0xffffffffu, t < 0 || t >= reach || numbers[t] != number);
    };
    int first = token - HISTORY;
    uint32_t marks = others(first);
    const int start = first + 32 - __clz(marks & ((1u << HISTORY) - 1));
    for (marks &= ~0u << HISTORY; marks == 0; marks = others(first)) first += 32;
    const int end = first + __ffs(marks) - 1;
    return {start, end, batch, number < 0, start == 0 && number >= 0, end == length && number >= 0};
  }
{% else %}
  __forceinline__ Sequence at(int, int) const { return {0, length, batch, false, true, true}; }
{% endif %}

  // The sequence that starts from this initial state, and the one that leaves this final state.
{% if has_cu_seqlens %}
  __forceinline__ Sequence first(int64_t state) const { return numbered(state); }
  __forceinline__ Sequence last(int64_t state) const { return numbered(state); }
{% else %}
  __forceinline__ Sequence first(int64_t) const { return length ? at(0, HISTORY) : Sequence{0, 0, batch, false, true, true}; }
  __forceinline__ Sequence last(int64_t) const { return length ? at(length - 1, length) : first(0); }
{% endif %}

  // Calls `visit(sequence, from, to)` for each stretch of the tokens from `from` to `limit` that lies in one sequence.
  template <class Visit> __forceinline__ void for_each_sequence(int from, int limit, Visit visit) const {
{% if has_cu_seqlens or has_seq_idx %}
    while (from < limit) {
      const Sequence sequence = at(from, limit);
      const int to = min(sequence.end, limit);
      visit(sequence, from, to);
      from = to;
    }
{% else %}
    if (from < limit) visit(at(from, limit), from, limit);
{% endif %}
  }
};

// One thread's channels of a row of x, and of the initial states.
struct Inputs {
  const T *x, *initial_state;
  int64_t token_stride, channels;

  // A token of the sequence, or one of the HISTORY before its start.
  __forceinline__ Packed at(const Sequence& sequence, int token) const {
    if (token >= sequence.start) return Packed::load(x + token * token_stride);
{% if has_initial_state %}
    if (sequence.has_initial) return Packed::load(initial_state + ((sequence.state + 1) * HISTORY + token - sequence.start) * channels);
{% endif %}
    return Packed::zeros();
  }

  __forceinline__ Window window_before(const Sequence& sequence, int token) const {
    Packed earlier[HISTORY];
#pragma unroll
    for (int k = 0; k < HISTORY; ++k) earlier[k] = at(sequence, token - HISTORY + k);
    Window window;
#pragma unroll
    for (int k = 0; k < HISTORY; ++k) window.push(earlier[k]);
    return window;
  }
};

// COUNT consecutive tokens, all of whose loads are in flight together.
// `source` points at token `first`; those from `end` on are zero.
template <int COUNT> struct Tokens {
  Packed items[COUNT];
  __forceinline__ void load(const T* source, int64_t stride, int first, int end) {
#pragma unroll
    for (int j = 0; j < COUNT; ++j) items[j] = first + j < end ? Packed::load(source + j * stride) : Packed::zeros();
  }
};

__forceinline__ void store_zeros(T* row, int64_t stride, int from, int to) {
  for (int token = from; token < to; ++token) Packed::zeros().store(row + token * stride);
}
