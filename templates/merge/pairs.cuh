{% include "lib/reduce.cuh" %}

// A cluster is named by its first token. The sums over pairs of clusters form an upper triangle, row after row.
__forceinline__ uint32_t pair_index(uint32_t row, uint32_t column, uint32_t n) {
  return row * (2 * n - row - 3) / 2 + column - 1;
}

__forceinline__ double nan_as_lowest(double sum) { return sum == sum ? sum : -HUGE_VAL; }

// Two clusters that might be joined, as integers that sort in order of merit. All zeros is no candidate.
struct Candidate {
  uint64_t merit;  // the mean similarity
  uint32_t pair;   // the complement of (row, partner), so that a tie goes to the smallest

  static __forceinline__ Candidate of(double mean, uint32_t row, uint32_t partner) {
    const int64_t bits = __double_as_longlong(mean == 0.0 ? 0.0 : mean);
    return {uint64_t(bits ^ (bits >> 63 | INT64_MIN)), ~(row << 16 | partner)};
  }
  __forceinline__ uint32_t row() const { return ~pair >> 16; }
  __forceinline__ uint32_t partner() const { return ~pair & 0xffff; }
  __forceinline__ bool beats(Candidate other) const {
    return merit > other.merit || (merit == other.merit && pair > other.pair);
  }
  __forceinline__ void keep_better(Candidate other) {
    if (other.beats(*this)) *this = other;
  }
  __forceinline__ Candidate best_in_warp() const {
    const uint32_t high = warp_max(uint32_t(merit >> 32));
    const uint32_t low = warp_max(uint32_t(merit >> 32) == high ? uint32_t(merit) : 0u);
    const uint64_t top = uint64_t(high) << 32 | low;
    return {top, warp_max(merit == top ? pair : 0u)};
  }
};

// What is known of one row of the triangle: its best candidate, and the tokens in its cluster.
struct alignas(16) Row {
  uint64_t merit;
  uint32_t pair, size;
  __forceinline__ Candidate best() const { return {merit, pair}; }
};
