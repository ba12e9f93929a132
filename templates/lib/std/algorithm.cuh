// The parts of <algorithm> that kernels use. libcu++ for CUDA 12 has no public header for them.
#include <utility>
namespace std {
template <class T> constexpr const T& min(const T& a, const T& b) { return b < a ? b : a; }
template <class T> constexpr const T& max(const T& a, const T& b) { return a < b ? b : a; }
template <class T> constexpr const T& clamp(const T& x, const T& low, const T& high) { return min(max(x, low), high); }
template <class T> constexpr T min(initializer_list<T> items) {
  T least = *items.begin();
  for (const T& item : items) least = min(least, item);
  return least;
}
template <class T> constexpr T max(initializer_list<T> items) {
  T most = *items.begin();
  for (const T& item : items) most = max(most, item);
  return most;
}
}
