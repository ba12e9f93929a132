// A tile of W X on sm_90a, through Gram's ring of stages. It covers the tokens from `first` to `end`, whose weights start
// at `images`. `tokens_map` has a box of GRAM_STEP x 64.
__forceinline__ void load_weighing(Gram& gram, const WeightImage* images, const TensorMap& tokens_map, const GramTile& tile,
                                   int first, int end) {
#pragma unroll 1
  for (int image = 0; image < image_count(end - first); ++image, ++gram.step) {
    Mbarrier& full = gram.shared.pipeline.acquire(gram.step, sizeof(WeightStage));
    WeightStage& stage = reinterpret_cast<WeightStage&>(gram.shared.stages[gram.step % STAGES]);
    bulk_load(&stage.rows, images + image, sizeof(WeightImage), full);
    tma_load(stage.columns, tokens_map, full, tile.matrix, (image_count(first) + image) * GRAM_STEP, tile.column);
  }
}

__forceinline__ void weigh_tokens(Gram& gram, Tile<WIDTH>& d, int first, int end) {
  const int row_length = gram.row_length;
  gram.row_length = image_count(end - first) * GRAM_STEP;
  gram.multiply<WeightStage>(d, GramTile{});
  gram.row_length = row_length;
}

// Room for barriers, at the end of the first group's workspace.
template <class Shared> __forceinline__ Shared& spare_workspace(Gram& gram) {
  static_assert(sizeof(Coefficients) + sizeof(Shared) <= WORKSPACE, "WORKSPACE is too small");
  return reinterpret_cast<Shared*>(gram.shared.workspaces[1])[-1];
}
