{% include "fp8/group.cuh" %}
{% include "fp8/scale.cuh" %}

// Writes a group's codes and its scale. A whole warp calls it.
template <class Element>
__forceinline__ void quantise_group(const Vector<Element, WIDTH>& values, const GroupPart& part, float eps, int64_t rows,
                                    int64_t columns, e4m3* q, float* scale) {
  const float s = multiplier(fmaxf(eps, warp_max<LANES>(thread_amax<1>(&values))));
  store_part(q + part.row * columns + part.column, encode(values, s), part.count);
{% if column_major_scales %}
  const int64_t place = part.group * ((rows + 3) / 4 * 4) + part.row;
{% else %}
  const uint32_t place = part.row * block_count(columns) + part.group;
{% endif %}
  if (threadIdx.x % LANES == 0 && part.count > 0) scale[place] = __frcp_rn(s);
}
