// The shared-memory layout that TMA writes and wgmma reads. It also frees ldmatrix and stmatrix of bank conflicts.

// Where byte `offset` of an array with rows of SWIZZLE bytes lies: the 16-byte pieces of each row are permuted.
template <int SWIZZLE>
__forceinline__ constexpr uint32_t swizzled_offset(uint32_t offset) {
  return offset ^ ((offset >> 3) & (SWIZZLE - 16));
}

// ROWS x COLUMNS elements, stored as panels that are SWIZZLE bytes wide, one after another. A panel is one TMA box.
// SWIZZLE = 16 permutes nothing. Elements are contiguous only within an aligned piece of 16 bytes.
template <typename Element, int ROWS, int COLUMNS, int SWIZZLE = 128>
struct alignas(8 * SWIZZLE) SwizzledTile {
  using Value = Element;
  static constexpr int ROW_COUNT = ROWS, COLUMN_COUNT = COLUMNS;
  static constexpr int PANEL_COLUMNS = SWIZZLE / sizeof(Element);
  static constexpr int PITCH = PANEL_COLUMNS;  // at(row + 8 * n, column) is at(row, column) + 8 * n * PITCH
  static constexpr int PANELS = COLUMNS / PANEL_COLUMNS;
  static constexpr int PANEL_BYTES = ROWS * SWIZZLE;
  static_assert(SWIZZLE == 16 || SWIZZLE == 32 || SWIZZLE == 64 || SWIZZLE == 128, "SWIZZLE is 16, 32, 64 or 128");
  static_assert(COLUMNS % PANEL_COLUMNS == 0, "a tile's row must be a multiple of SWIZZLE bytes");
  static_assert(ROWS % 8 == 0, "a tile's rows come in groups of 8");

  uint8_t panels[PANELS][PANEL_BYTES];

  // The byte offset of an element before swizzling.
  static __forceinline__ constexpr uint32_t offset(uint32_t row, uint32_t column) {
    return column / PANEL_COLUMNS * PANEL_BYTES + row * SWIZZLE + column % PANEL_COLUMNS * sizeof(Element);
  }

  __forceinline__ Element* at(uint32_t row, uint32_t column) {
    // swizzled_offset(offset(row, column)), arranged so that whole groups of rows fold into an address's constant.
    const uint32_t mask = (row * SWIZZLE >> 3) & (SWIZZLE - 16);
    const uint32_t within_row = (column % PANEL_COLUMNS * uint32_t(sizeof(Element))) ^ mask;
    return reinterpret_cast<Element*>(&panels[column / PANEL_COLUMNS][row * SWIZZLE + within_row]);
  }

  __forceinline__ const Element* at(uint32_t row, uint32_t column) const {
    return const_cast<SwizzledTile*>(this)->at(row, column);
  }
};

// A plain row-major tile. Its rows are 8 elements longer than they need be, which also avoids bank conflicts.
template <typename Element, int ROWS, int COLUMNS>
struct alignas(16) PaddedTile {
  using Value = Element;
  static constexpr int ROW_COUNT = ROWS, COLUMN_COUNT = COLUMNS, PITCH = COLUMNS + 8;
  Element values[ROWS * PITCH];

  __forceinline__ Element* at(uint32_t row, uint32_t column) { return values + row * PITCH + column; }
  __forceinline__ const Element* at(uint32_t row, uint32_t column) const { return values + row * PITCH + column; }
};
