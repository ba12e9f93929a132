// Which tokens a block scans.

struct Span { int64_t batch, start, length; };

// Offsets are clamped, so that no value in cu_seqlens leads out of bounds.
template <class Index> __forceinline__ int64_t boundary(const Index* cu_seqlens, int64_t i, int64_t length) {
  return min(max(int64_t(cu_seqlens[i]), int64_t(0)), length);
}

template <bool PACKED, class Index>
__forceinline__ Span sequence_span(const Index* cu_seqlens, int64_t sequence, int64_t length) {
  if constexpr (!PACKED) return {sequence, 0, length};
  const int64_t start = boundary(cu_seqlens, sequence, length), end = boundary(cu_seqlens, sequence + 1, length);
  return {0, start, max(end - start, int64_t(0))};
}

// Padding before the first packed sequence and after the last gives zeros. `threads` threads clear `columns` of each row.
template <class Index>
__forceinline__ void clear_padding(T* y, int64_t row_size, int columns, const Index* cu_seqlens, int64_t sequence,
                                   int64_t sequences, int64_t length, int thread, int threads) {
  const int64_t before = sequence == 0 ? boundary(cu_seqlens, 0, length) : 0;
  const int64_t after = sequence == sequences - 1 ? length - boundary(cu_seqlens, sequences, length) : 0;
#pragma unroll 1
  for (int64_t i = thread; i < before + after; i += threads) {
    T* row = y + (i < before ? i : length - 1 - (i - before)) * row_size;
#pragma unroll 1
    for (int column = 0; column < columns; ++column) row[column] = T(0.0f);
  }
}

template <class Index> __forceinline__ bool is_padding(const Index* cu_seqlens, int64_t sequences, int64_t length, int64_t token) {
  return token < boundary(cu_seqlens, 0, length) || token >= boundary(cu_seqlens, sequences, length);
}
