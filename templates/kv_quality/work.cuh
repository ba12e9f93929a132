{% include "lib/double.cuh" %}
{% include "lib/reduce.cuh" %}

// A block multiplies a stretch of one head's cache with a team of up to TEAM queries. A team of 8 uses the f64 tensor
// cores, and a lane ends with the sums of members 2 * (lane % 4) and the next. A team of 1 uses plain multiply-adds.
constexpr int WARPS = THREADS / 32, WIDTH = 8, PER_LANE = TEAM == 1 ? 1 : 2;
using Part = Vector<F, WIDTH>;

// `count` is how many elements remain in the row. When ALIGNED it is never between 0 and WIDTH.
__forceinline__ Part load_part(const F* source, int count) {
  if constexpr (ALIGNED) return count > 0 ? Part::load(source) : Part::zeros();
  else return Part::load_first(source, count);
}

// The member whose factor this lane passes to accumulate().
__forceinline__ int supplied_member() { return TEAM == 1 ? 0 : threadIdx.x % 32 / 4; }

__forceinline__ void accumulate(double (&x_sums)[PER_LANE], double (&y_sums)[PER_LANE], double x, double y, double factor) {
{% if TEAM == 1 %}
  x_sums[0] = fma(x, factor, x_sums[0]);
  y_sums[0] = fma(y, factor, y_sums[0]);
{% else %}
  mma_m16n8k4(x_sums, y_sums, x, y, factor);
{% endif %}
}

// Which work a block has. The teams of one stretch are neighbours in the grid, so that memory is read once for them all.
struct Stretch {
  int64_t head, query, start;  // the team's first query among all heads'; the first token
  int index, tokens, members;
  bool first_team;

  __forceinline__ Stretch(uint32_t block, int length, int64_t all_tokens, int64_t group) {
    const uint32_t teams = (group + TEAM - 1) / TEAM, stretches = (all_tokens + length - 1) / length, team = block % teams;
    head = block / teams / stretches;
    index = block / teams % stretches;
    query = head * group + team * TEAM;
    start = int64_t(index) * length;
    tokens = min(all_tokens - start, int64_t(length));
    members = min(group - team * TEAM, int64_t(TEAM));
    first_team = team == 0;
  }
};
