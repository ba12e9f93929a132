{% include "lib/double.cuh" %}
{% include "lib/lengths.cuh" %}
{% include "lib/reduce.cuh" %}

// A block multiplies a stretch of one head's cache with a tile of up to QUERIES queries, its members. A tile of 8 uses
// the f64 tensor cores, and a lane ends with the sums of members 2 * (lane % 4) and the next. A tile of 1 uses plain
// multiply-adds.
constexpr int WARPS = THREADS / 32, WIDTH = 8, PER_LANE = QUERIES == 1 ? 1 : 2;
template <class Element> using Part = Vector<Element, WIDTH>;
template <class A, class B> constexpr int WIDER = sizeof(A) > sizeof(B) ? sizeof(A) : sizeof(B);

// `count` is how many elements remain in the row. When ALIGNED it is never between 0 and WIDTH.
template <class Element> __forceinline__ Part<Element> load_part(const Element* source, int count) {
  if constexpr (ALIGNED) return count > 0 ? Part<Element>::load(source) : Part<Element>::zeros();
  else return Part<Element>::load_first(source, count);
}

// The member whose factor this lane passes to accumulate().
__forceinline__ int supplied_member() { return QUERIES == 1 ? 0 : threadIdx.x % 32 / 4; }

__forceinline__ void accumulate(double (&x_sums)[PER_LANE], double (&y_sums)[PER_LANE], double x, double y, double factor) {
{% if QUERIES == 1 %}
  x_sums[0] = fma(x, factor, x_sums[0]);
  y_sums[0] = fma(y, factor, y_sums[0]);
{% else %}
  mma_m16n8k4(x_sums, y_sums, x, y, factor);
{% endif %}
}

// Which work a block has. The tiles of one stretch are neighbours in the grid, so that memory is read once for them all.
// Whole warps construct it.
struct WorkItem {
  static constexpr bool RAGGED = PADDED && QUERIES > 1;  // the members may differ in length
  Lengths lengths;
  int64_t head, query, start;  // the tile's first query among all heads'; the first token
  int index, members;
  int extent, tokens, common;  // the stretch's tokens: with padding, those that any member sees, and those that all see
  bool first_tile;

  __forceinline__ WorkItem(int stretch, Lengths lengths, int64_t group) : lengths(lengths) {
    const uint32_t tiles = (group + QUERIES - 1) / QUERIES, stretches = (lengths.most + stretch - 1) / stretch;
    const uint32_t tile = blockIdx.x % tiles;
    head = blockIdx.x / tiles / stretches;
    index = blockIdx.x / tiles % stretches;
    query = head * group + tile * QUERIES;
    start = int64_t(index) * stretch;
    tokens = common = extent = min(lengths.most - start, int64_t(stretch));
    members = min(group - tile * QUERIES, int64_t(QUERIES));
    first_tile = tile == 0;
    if constexpr (PADDED) {
      const int own = read_tokens(min(int(threadIdx.x % QUERIES), members - 1));
      tokens = warp_max<QUERIES>(own), common = warp_reduce<QUERIES>(own, Min());
    }
  }

  __forceinline__ int read_tokens(int member) const { return min(max(lengths[query + member] - start, int64_t(0)), int64_t(extent)); }

  // How many of the stretch's tokens a member sees.
  __forceinline__ int tokens_of(int member) const { return member >= members ? 0 : RAGGED && common < tokens ? read_tokens(member) : tokens; }
};
