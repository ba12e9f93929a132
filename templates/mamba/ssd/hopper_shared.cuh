{% include "lib/roles.cuh" %}
{% include "lib/tile_wgmma.cuh" %}
{% include "lib/tma.cuh" %}
{% include "mamba/ssd/hopper_tables.cuh" %}
{% from "lib/wgmma.cuh.j2" import wgmma_widths %}
{{ wgmma_widths(64, WIDTH) }}
// What the warpgroups of the Hopper kernel hand to each other.

constexpr int SLOTS = 2;  // how many chunks the producer may be ahead
using Mma = WarpgroupMma;
using StateTile = SwizzledTile<T, CHUNK, WIDTH>;
using SquareTile = SwizzledTile<T, CHUNK, 64>;

// What TMA moves for one chunk. y replaces x in its tile.
struct Stage {
  StateTile b{{ ", c" if OUTPUT else "" }};
  SquareTile x[BLOCK_HEADS]{{ ", z[BLOCK_HEADS]" if OUTPUT and has_z else "" }};
};

// A table is a long chain of shuffles. So each slice has a warp for it, and a lone slice makes four chunks' at once.
constexpr int TABLES_AT_ONCE = BLOCK_HEADS == 1 ? 4 : 1, MASK_TABLES = 2 * TABLES_AT_ONCE, SCAN_TABLES = BLOCK_HEADS == 1 ? 8 : SLOTS + 1;

// As many stages as fit beside the rest of Shared.
constexpr int OTHER_BYTES = BLOCK_HEADS * (OUTPUT * SLOTS * sizeof(SquareTile) + MASK_TABLES * sizeof(MaskTable) + SCAN_TABLES * sizeof(ScanTable)) + 1024;
constexpr int STAGES_THAT_FIT = (SHARED_ROOM - OTHER_BYTES) / sizeof(Stage), STAGES = STAGES_THAT_FIT < 5 ? STAGES_THAT_FIT : 5;

// Says when a chunk's loads have landed. The pipeline says when its stage is free again.
struct Arrivals {
  Mbarrier barriers[STAGES];

  __forceinline__ void init() { for (Mbarrier& barrier : barriers) barrier.init(1); }
  __forceinline__ void wait(uint32_t chunk) { barriers[chunk % STAGES].wait(chunk / STAGES % 2); }
  __forceinline__ Mbarrier& expect(uint32_t chunk, uint32_t bytes) {
    barriers[chunk % STAGES].arrive_expect_tx(bytes);
    return barriers[chunk % STAGES];
  }
};

struct Shared {
  Stage stages[STAGES];
{% if OUTPUT %}
  SquareTile masked[SLOTS][BLOCK_HEADS];  // the pipeline's stages
{% endif %}
  MaskTable mask_tables[MASK_TABLES][BLOCK_HEADS];
  ScanTable scan_tables[SCAN_TABLES][BLOCK_HEADS];
  Arrivals group_loads, slice_loads;  // B and C, which the producer needs; x and z, which are needed later
  Pipeline<SLOTS> pipeline;           // one step for each chunk
  uint32_t ticket;

  __forceinline__ Stage& stage(uint32_t chunk) { return stages[chunk % STAGES]; }
};
static_assert(SLOTS <= STAGES);

// A block's slices, which share B and C, and the tokens that it takes them through.
struct BlockWork {
  int group, first_slice, members;
  int batch, start, length;

  __forceinline__ uint32_t chunks() const { return (length + CHUNK - 1) / CHUNK; }
  __forceinline__ int head(int member) const { return (first_slice + member) / SLICES; }
  __forceinline__ int channel(int member) const { return (first_slice + member) % SLICES * 64; }

  template <class Visit> __forceinline__ void for_members(Visit visit) const {
#pragma unroll
    for (int member = 0; member < BLOCK_HEADS; ++member)
      if (member < members) visit(member);
  }
};
