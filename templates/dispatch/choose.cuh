// Choose a copy by the weights of one row, adding them left to right, and give their total. -1 if there is no copy.
template <class Weights> __forceinline__ int choose_copy(Weights weight, int length, float r, float& total) {
  total = 0.0f;
  for (int copy = 0; copy < length; ++copy) total = __fadd_rn(total, weight(copy));
  const float threshold = __fmul_rn(r, total);
  int first_above = -1, last_positive = -1;
  float running = 0.0f;
  for (int copy = 0; copy < length; ++copy) {
    running = __fadd_rn(running, weight(copy));
    if (first_above < 0 && running > threshold) first_above = copy;
    if (weight(copy) > 0.0f) last_positive = copy;
  }
  return first_above >= 0 ? first_above : last_positive;
}
