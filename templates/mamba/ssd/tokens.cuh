{% include "lib/tile_copy.cuh" %}
{% include "mamba/step_size.cuh" %}
{% include "mamba/ssd/work.cuh" %}
// How the scan's kernels reach their arguments. tokens.cuh.j2 has macros that make these from a kernel's parameters.

// An array of shape [BATCH, LENGTH, heads or groups, COLUMNS].
template <class Element, int COLUMNS> struct TokenArray {
  Element* data;
  int64_t batch_stride, token_stride, head_stride;

  __forceinline__ Element* at(int64_t batch, int64_t token, int64_t head) const {
    return data + batch * batch_stride + token * token_stride + head * head_stride;
  }

  // A row for each of the span's tokens.
  __forceinline__ GlobalMatrix<Element> matrix(const Span& span, int head, bool aligned) const {
    return {at(span.batch, span.start, head), token_stride, int(span.length), COLUMNS, aligned};
  }
};

// One head's part of an array of states. `index` counts heads over all sequences.
template <class Element> __forceinline__ GlobalMatrix<Element> head_state(Element* states, int64_t index, bool aligned = false) {
  return {states + index * HEAD_DIM * STATE_DIM, STATE_DIM, HEAD_DIM, STATE_DIM, aligned};
}

// The same from a warp's first channel on. Where the sizes show that all of its 16 exist, no row is checked.
template <class Element> __forceinline__ GlobalMatrix<Element> warp_rows(GlobalMatrix<Element> head, int channel) {
  GlobalMatrix<Element> matrix = head.moved(channel, 0);
  if (HEAD_DIM % 64 == 0) matrix.rows = 16;
  return matrix;
}

template <class Element> __forceinline__ GlobalMatrix<Element> warp_state(Element* states, int64_t index, int channel, bool aligned) {
  return warp_rows(head_state(states, index, aligned), channel);
}

// A log decay, in powers of two, that leaves nothing of the state.
constexpr float FORGET = -160.0f;

// One token's log decay, in powers of two. The floor keeps cumulative decays small enough for their differences to be
// accurate.
__forceinline__ float log_decay(float step, float rate) {
  const float change = step * rate * LOG2_E;
  return change < FORGET ? FORGET : change;
}

struct StepAndDecay { float step, log_decay; };

// What sets one head's steps and decays along one row of the batch.
struct HeadSteps {
  const DT* dt;
  int64_t stride;
  const INDEX* seq_idx;
  float rate, bias, low, high;

  // One token's inputs as they are in memory, so that nothing waits for them until finish().
  struct Fetched {
    Vector<DT, 1> dt;
    INDEX sequence, previous;
  };
  __forceinline__ Fetched fetch(int64_t token) const {
    return {Vector<DT, 1>::load(dt + token * stride){{ ", seq_idx[token], seq_idx[max(token - 1, int64_t(0))]" if has_seq_idx else "" }}};
  }

  // Both are zero for a token that does not exist.
  __forceinline__ StepAndDecay finish(const Fetched& token, bool exists = true) const {
    const float step = step_size<{{ dt_softplus }}>(token.dt[0] + bias, low, high);
    return {exists ? step : 0.0f, !exists ? 0.0f : token.sequence != token.previous ? FORGET : log_decay(step, rate)};
  }

  __forceinline__ float step(int64_t token) const { return finish(fetch(token)).step; }

  // Whether seq_idx starts a new sequence here.
  __forceinline__ bool restarts(int64_t token) const { return fetch(token).sequence != fetch(token).previous; }

  // The gradient of dt from that of the step. It is zero where dt_limit clamps, even if the step's is not finite.
  // Equal limits make the step a constant, also for a dt that lies on them.
  __forceinline__ float dt_gradient(const Fetched& token, float step_gradient) const {
    const float value = token.dt[0] + bias, unclamped = {{ "softplus(value)" if dt_softplus else "value" }};
    return unclamped < low || unclamped > high || low == high ? 0.0f : step_gradient{{ " * sigmoid(value)" if dt_softplus else "" }};
  }
};
