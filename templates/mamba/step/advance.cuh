{% include "lib/reduce.cuh" %}
{% include "lib/vector.cuh" %}
{% include "mamba/step_size.cuh" %}
// One token of the recurrence on ROWS rows of a state, by LANES neighbouring lanes, WIDTH columns each at a time.

// What a token does to one row: h = decay * h + drive * B.
struct RowUpdate { float decay, drive; };

// Updates the first `rows` rows, and gives every lane each row's C . h. `update(row)` is called once the state's loads
// are under way, so that its own loads wait alongside them. The whole warp must call this.
template <class Stored, class Element, class Update>
__forceinline__ void advance(Stored* state, int64_t row_stride, int rows, const Element* B, const Element* C,
                             Update update, float (&readout)[ROWS]) {
#pragma unroll
  for (int row = 0; row < ROWS; ++row) readout[row] = 0.0f;
#pragma unroll 1
  for (int n = threadIdx.x % LANES * WIDTH; n < STATE_DIM && rows > 0; n += LANES * WIDTH) {
    Vector<Stored, WIDTH> h[ROWS];
#pragma unroll
    for (int row = 0; row < ROWS; ++row)
      h[row] = Vector<Stored, WIDTH>::load(state + min(row, rows - 1) * row_stride + n);
    RowUpdate updates[ROWS];
#pragma unroll
    for (int row = 0; row < ROWS; ++row) updates[row] = update(min(row, rows - 1));
    using Columns = Vector<Element, WIDTH>;  // B and C are slices of a projection, so they may lie anywhere
    const Columns b = Columns::load_unaligned(B + n), c = Columns::load_unaligned(C + n);
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      float next[WIDTH];
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) {
        next[i] = fmaf(updates[row].decay, h[row][i], updates[row].drive * b[i]);
        readout[row] = fmaf(next[i], c[i], readout[row]);
      }
      if (row < rows) Vector<Stored, WIDTH>::round(next).store(state + row * row_stride + n);
    }
    if constexpr (STATE_DIM <= LANES * WIDTH) break;
  }
#pragma unroll
  for (int row = 0; row < ROWS; ++row) readout[row] = warp_sum<LANES>(readout[row]);
}

// What turns a row's readout into its result. They stay as they are stored, since a conversion would wait for its load.
template <class Skip> struct RowEnding { Skip skip; T input, gate; };

// The rows' results are spread over the lanes. A lane fetches the endings of its own before the state, since after it
// they would cost a second wait for memory.
template <class Skip> struct Results {
  static constexpr int COUNT = (ROWS + LANES - 1) / LANES;
  RowEnding<Skip> endings[COUNT] = {};
  const int rows, lane = threadIdx.x % LANES;

  template <class Fetch> __forceinline__ Results(int rows, Fetch fetch) : rows(rows) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      if (i * LANES + lane < rows) endings[i] = fetch(i * LANES + lane);
  }

  template <class Finish> __forceinline__ void write(T* y, const float (&readout)[ROWS], Finish finish) const {
#pragma unroll
    for (int first = 0; first < ROWS; first += LANES) {
      float mine = readout[first];
#pragma unroll
      for (int i = first + 1; i < ROWS && i < first + LANES; ++i) mine = first + lane == i ? readout[i] : mine;
      if (first + lane < rows) y[first + lane] = T(finish(mine, endings[first / LANES]));
    }
  }
};

// Which piece of which item this thread's lanes take, when each item is `pieces` pieces of ROWS rows.
struct Place {
  uint32_t item, piece;
  __forceinline__ Place(uint32_t pieces, uint32_t block = blockIdx.x) {
    const uint32_t lane_group = block * (BLOCK_DIM / LANES) + threadIdx.x / LANES;
    item = lane_group / pieces, piece = lane_group % pieces;
  }
};
