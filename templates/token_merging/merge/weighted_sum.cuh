{% include "lib/vector.cuh" %}

// One warp's running sum of mass times token, over a slice of the columns. A lane has RUNS runs of WIDTH columns.
struct WeightedSum {
  static constexpr int WORDS = RUNS * WIDTH + 1;  // for each lane, when the sum is set aside
  float values[RUNS][WIDTH] = {};
  float mass = 0.0f;
  int column, columns;

  __forceinline__ WeightedSum(int slice, int columns)
      : column((slice * RUNS * 32 + threadIdx.x % 32) * WIDTH), columns(columns) {}

  __forceinline__ bool has(int v) const { return column + v * 32 * WIDTH < columns; }

  // Add, in lane order, the tokens that the lanes in `lanes` hold. ROWS of them are loaded at a time.
  __forceinline__ void add_tokens(const T* sequence, uint32_t lanes, int token, float weight) {
    while (lanes) {
      Vector<T, WIDTH> rows[ROWS][RUNS];
      float weights[ROWS];
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        const int lane = __ffs(lanes) - 1;
        const T* row = sequence + column + int64_t(__shfl_sync(~0u, token, lane)) * columns;
        const float its_weight = __shfl_sync(~0u, weight, lane);
        weights[r] = lanes ? its_weight : 0.0f;
#pragma unroll
        for (int v = 0; v < RUNS; ++v)
          rows[r][v] = lanes && has(v) ? Vector<T, WIDTH>::load(row + v * 32 * WIDTH) : Vector<T, WIDTH>::zeros();
        lanes &= lanes - 1;
      }
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        mass += weights[r];
#pragma unroll
        for (int i = 0; i < RUNS * WIDTH; ++i)
          values[i / WIDTH][i % WIDTH] = fmaf(weights[r], rows[r][i / WIDTH][i % WIDTH], values[i / WIDTH][i % WIDTH]);
      }
    }
  }

  // Write the sum to WORDS x 32 floats, for another warp's add_part.
  __forceinline__ void set_aside(float* part) const {
#pragma unroll
    for (int i = 0; i < WORDS - 1; ++i) part[32 * i + threadIdx.x % 32] = values[i / WIDTH][i % WIDTH];
    part[32 * (WORDS - 1) + threadIdx.x % 32] = mass;
  }

  __forceinline__ void add_part(const float* part) {
#pragma unroll
    for (int i = 0; i < WORDS - 1; ++i) values[i / WIDTH][i % WIDTH] += part[32 * i + threadIdx.x % 32];
    mass += part[32 * (WORDS - 1) + threadIdx.x % 32];
  }

  __forceinline__ void store_mean(T* row) const {
    const float scale = 1.0f / mass;
#pragma unroll
    for (int v = 0; v < RUNS; ++v) {
      float means[WIDTH];
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) means[i] = mass <= 1e-8f ? 0.0f : values[v][i] * scale;
      if (has(v)) Vector<T, WIDTH>::round(means).store(row + column + v * 32 * WIDTH);
    }
  }
};
