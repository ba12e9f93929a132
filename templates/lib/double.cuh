{% include "lib/vector.cuh" %}
// Arithmetic in f64 on narrower data.

// Element i as a double, in one conversion. Keep i constant.
template <class Element, int COUNT> __forceinline__ double widen(const Vector<Element, COUNT>& v, int i) {
  if constexpr (is_same<Element, f16>) {
    double x;
    asm("cvt.f64.f16 %0, %1;" : "=d"(x) : "h"(uint16_t(v.words[i / 2] >> i % 2 * 16)));
    return x;
  } else {
    return v[i];
  }
}
{% if ARCH >= 80 %}

// D (16 x 8) += A (16 x 4) B (4 x 8) on the tensor cores, by all 32 lanes together. With g = lane / 4 and t = lane % 4,
// a0 and a1 are A[g][t] and A[g + 8][t], b is B[t][g], and d0[i] and d1[i] are D[g][2t + i] and D[g + 8][2t + i].
__forceinline__ void mma_m16n8k4(double (&d0)[2], double (&d1)[2], double a0, double a1, double b) {
{% if ARCH >= 90 %}
  asm volatile("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 { %0, %1, %2, %3 }, { %4, %5 }, { %6 }, { %0, %1, %2, %3 };"
               : "+d"(d0[0]), "+d"(d0[1]), "+d"(d1[0]), "+d"(d1[1]) : "d"(a0), "d"(a1), "d"(b));
{% else %}
{% for half in (0, 1) %}
  asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 { %0, %1 }, { %2 }, { %3 }, { %0, %1 };"
               : "+d"(d{{ half }}[0]), "+d"(d{{ half }}[1]) : "d"(a{{ half }}), "d"(b));
{% endfor %}
{% endif %}
}
{% endif %}
