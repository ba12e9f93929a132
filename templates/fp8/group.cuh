{% include "fp8/parts.cuh" %}

// The groups of all rows are numbered in order, so that short rows fill a block as well as long ones. LANES neighbouring
// lanes share a group, WIDTH elements each, and a thread has a part in ITEMS groups, which it loads before it uses any.
constexpr int LANES = BLOCK / WIDTH;

// Where a thread's part of one group lies.
struct GroupPart {
  uint32_t row, group;  // the group's place within the row
  int64_t column;
  int count;  // the elements from `column` to the end of the group: none, if the group is past the last

  GroupPart() = default;
  __forceinline__ GroupPart(int item, int64_t rows, int64_t columns) {
    const uint32_t index = (blockIdx.x * ITEMS + item) * (BLOCK_DIM / LANES) + threadIdx.x / LANES;
    const int offset = threadIdx.x % LANES * WIDTH;
    row = index / block_count(columns), group = index % block_count(columns);
    column = int64_t(group) * BLOCK + offset;
    count = row < rows ? block_extent(group, columns) - offset : 0;
  }
};
