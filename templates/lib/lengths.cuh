// For ops with an optional input `lengths`: how many leading tokens of each padded row are real.
constexpr bool PADDED = {{ "true" if has_lengths else "false" }};

struct Lengths {
  const LENGTH* values;
  int64_t most, least = 0;  // the row's size, which is every row's length unless PADDED; what a length is raised to

  __forceinline__ int64_t operator[](int64_t row) const {
    if constexpr (PADDED) return min(max(int64_t(values[row]), least), most);
    else return most;
  }
};
