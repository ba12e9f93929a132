{% include "kv_quality/work.cuh" %}

// Four lanes span STEP columns of a key, and a warp takes two sets of eight keys. It asks for 256 bytes of each before
// it uses any, so that it reads whole rows of a usual cache at once.
constexpr int STEP = 4 * WIDTH;

// A tile's queries. When STAGED they are widened once, into shared memory, in the order that lanes read them.
template <class Element> struct Queries {
  const Element* rows;
  int members, width;

  __forceinline__ Queries(const Element* rows, int members, int width) : rows(rows), members(members), width(width) {
    if constexpr (STAGED) {
#pragma unroll 1
      for (int i = threadIdx.x; i < (width + STEP - 1) / STEP * 4 * QUERIES; i += THREADS) {
        const int step = i / (4 * QUERIES), lane = i % (4 * QUERIES);
        const auto part = load(lane / 4, step * STEP + lane % 4 * WIDTH);
#pragma unroll
        for (int j = 0; j < WIDTH; j += 2) staged(step, j, lane) = make_double2(widen(part, j), widen(part, j + 1));
      }
      __syncthreads();
    }
  }

  __forceinline__ Part<Element> load(int member, int column) const {
    return load_part(rows + member * width + column, member < members ? width - column : 0);
  }

  static __forceinline__ double2& staged(int step, int j, int lane) {
    return dynamic_shared<double2>()[(step * WIDTH + j) / 2 * 4 * QUERIES + lane];
  }

  __forceinline__ void read(int step, double (&factors)[WIDTH]) const {
    if constexpr (STAGED) {
#pragma unroll
      for (int j = 0; j < WIDTH; j += 2) {
        const double2 pair = staged(step, j, threadIdx.x % (4 * QUERIES));
        factors[j] = pair.x, factors[j + 1] = pair.y;
      }
    } else {
      const auto part = load(supplied_member(), step * STEP + threadIdx.x % 4 * WIDTH);
#pragma unroll
      for (int j = 0; j < WIDTH; ++j) factors[j] = widen(part, j);
    }
  }
};

// Adds the tile's dot products with two keys to `dots`. `visit` sees each pair of elements that this lane loaded.
template <class Query, class X, class Y, class Visit>
__forceinline__ void dot_keys(double (&dots)[2][PER_LANE], const Queries<Query>& queries, const X* x_row, bool has_x,
                              const Y* y_row, bool has_y, Visit visit) {
  constexpr int STEPS = ALIGNED ? 256 / WIDER<X, Y> / STEP : 1;
  const int width = queries.width;
#pragma unroll 1
  for (int first = 0; first * STEP < width; first += STEPS) {
    Part<X> x[STEPS];
    Part<Y> y[STEPS];
#pragma unroll
    for (int i = 0; i < STEPS; ++i) {
      const int column = (first + i) * STEP + threadIdx.x % 4 * WIDTH;
      x[i] = load_part(x_row + column, has_x ? width - column : 0);
      y[i] = load_part(y_row + column, has_y ? width - column : 0);
    }
#pragma unroll
    for (int i = 0; i < STEPS; ++i) {
      if (i > 0 && (first + i) * STEP >= width) break;
      double factors[WIDTH];
      queries.read(first + i, factors);
#pragma unroll
      for (int j = 0; j < WIDTH; ++j) {
        const double a = widen(x[i], j), b = widen(y[i], j);
        accumulate(dots[0], dots[1], a, b, factors[j]);
        visit(a, b);
      }
    }
  }
  if constexpr (QUERIES == 1) dots[0][0] = warp_sum<4>(dots[0][0]), dots[1][0] = warp_sum<4>(dots[1][0]);
}
