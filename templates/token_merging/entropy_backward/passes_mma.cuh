// The two passes for sm_75 and later, in which all threads copy and multiply.
struct Passes {
  Gram& gram;
  const void* copy;  // as copy.cu.j2 writes it
  WeightImage* images;
  const int width;

  template <class Scheduler, class Consume> __forceinline__ void run(const Scheduler& scheduler, Consume consume) { scheduler(consume); }

  __forceinline__ void publish_weights() {}  // weigh() starts with a barrier

  // The strip's tile of W X from `tile.column` on, over the tokens from `first` to `end`.
  __forceinline__ void weigh(Tile<WIDTH>& d, const GramTile& tile, int first, int end) {
    constexpr int THREADS = 2 * GROUP_THREADS, ACROSS = WIDTH / 8;
    const int row_length = (width + 7) / 8 * 8, row = threadIdx.x / ACROSS, column = threadIdx.x % ACROSS * 8;
    const GramElement* matrix = static_cast<const GramElement*>(copy) + int64_t(tile.matrix) * image_count(gram.tokens) * GRAM_STEP * row_length;
    const bool inside = tile.column + column < row_length;
    Gram::multiply_stages<WeightStage>(d, image_count(end - first), [&](WeightStage& stage, int image) {
#pragma unroll
      for (int i = 0; i < sizeof(WeightImage) / 16; i += THREADS)
        copy_async<16>(reinterpret_cast<uint4*>(&stage.rows) + i + threadIdx.x, reinterpret_cast<const uint4*>(images + image) + i + threadIdx.x);
#pragma unroll
      for (int i = 0; i < GRAM_STEP; i += THREADS / ACROSS) {
        const GramElement* source = matrix + int64_t((image_count(first) + image) * GRAM_STEP + row + i) * row_length + tile.column + column;
        copy_async<16>(stage.columns.at(row + i, column), inside ? source : matrix, inside);
      }
    });
  }
};
