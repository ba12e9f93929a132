{% include "fp8/parts.cuh" %}

// A thread block takes one 128 x 128 block. Sixteen threads span a row, eight elements each, and a thread has ROWS rows.
constexpr int WIDTH = 8, THREADS_PER_ROW = BLOCK / WIDTH;
constexpr int ROW_GROUPS = BLOCK_DIM / THREADS_PER_ROW, ROWS = BLOCK / ROW_GROUPS;
