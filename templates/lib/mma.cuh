// Tensor-core matmuls by one warp, for sm_75 and later. All 32 lanes make each call together.
//
// Fragments, with g = lane / 4 and t = lane % 4. A 16-bit register holds the element named and, in its upper half, the
// next one along k.
//
//              m16n8k16 (f16, bf16)      m16n8k8 (tf32)
//   a[0], a[1]   A[g][2t], A[g+8][2t]      A[g][t], A[g+8][t]
//   a[2], a[3]   the same at k + 8         the same at k + 4
//   b0, b1       B[2t][g], B[2t+8][g]      B[t][g], B[t+4][g]
//   d[0 .. 3]    D[g][2t], D[g][2t+1], D[g+8][2t], D[g+8][2t+1]

__forceinline__ uint32_t mma_lane() {
  uint32_t lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// Transposes a matrix of 8 x 8 16-bit elements, of which each lane holds [g][2t] and [g][2t+1].
__forceinline__ uint32_t transpose_8x8(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// ldmatrix and stmatrix move 1, 2 or 4 matrices of 8 x 8 16-bit elements. Lane 8i + j gives the address of row j of
// matrix i (16 bytes, aligned); r[i] is elements [g][2t] and [g][2t+1] of matrix i, or with _trans [2t][g] and [2t+1][g].
// On sm_75 the remaining lanes must give valid addresses too.
//
//   A from [m][k]:             ldmatrix(a, &tile[lane % 16][lane / 16 * 8])
//   A from [k][m]:             ldmatrix_trans(a, &tile[lane % 8 + lane / 16 * 8][lane / 8 % 2 * 8])
//   two Bs from [n][k]:        ldmatrix(b, &tile[lane % 8 + lane / 16 * 8][lane / 8 % 2 * 8])
//   two Bs from [k][n]:        ldmatrix_trans(b, &tile[lane % 16][lane / 16 * 8])
//   two packed Ds to [m][n]:   stmatrix(&tile[lane % 16][lane / 16 * 8], r)
{% for name, modifier in (("", ""), ("_trans", ".trans")) %}

template <int COUNT>
__forceinline__ void ldmatrix{{ name }}(uint32_t (&r)[COUNT], const void* row) {
  static_assert(COUNT == 1 || COUNT == 2 || COUNT == 4, "ldmatrix loads 1, 2 or 4 matrices");
  const uint32_t address = shared_address(row);
  if constexpr (COUNT == 1) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x1{{ modifier }}.shared.b16 { %0 }, [%1];"
                 : "=r"(r[0]) : "r"(address) : "memory");
  } else if constexpr (COUNT == 2) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2{{ modifier }}.shared.b16 { %0, %1 }, [%2];"
                 : "=r"(r[0]), "=r"(r[1]) : "r"(address) : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4{{ modifier }}.shared.b16 { %0, %1, %2, %3 }, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
  }
}

template <int COUNT>
__forceinline__ void stmatrix{{ name }}(void* row, const uint32_t (&r)[COUNT]) {
  static_assert(COUNT == 1 || COUNT == 2 || COUNT == 4, "stmatrix stores 1, 2 or 4 matrices");
  const uint32_t address = shared_address(row);
#if __CUDA_ARCH__ >= 900
  if constexpr (COUNT == 1) {
    asm volatile("stmatrix.sync.aligned.m8n8.x1{{ modifier }}.shared.b16 [%0], { %1 };"
                 :: "r"(address), "r"(r[0]) : "memory");
  } else if constexpr (COUNT == 2) {
    asm volatile("stmatrix.sync.aligned.m8n8.x2{{ modifier }}.shared.b16 [%0], { %1, %2 };"
                 :: "r"(address), "r"(r[0]), "r"(r[1]) : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4{{ modifier }}.shared.b16 [%0], { %1, %2, %3, %4 };"
                 :: "r"(address), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
  }
#else
  const uint32_t lane = mma_lane();
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    uint32_t pair = r[i];
{% if modifier %}
    pair = transpose_8x8(pair);
{% endif %}
    const uint32_t target = __shfl_sync(~0u, address, 8 * i + lane / 4) + lane % 4 * 4;
    asm volatile("st.shared.b32 [%0], %1;" :: "r"(target), "r"(pair) : "memory");
  }
#endif
}
{% endfor %}

#if __CUDA_ARCH__ < 800
// sm_75 has no tensor cores for bf16 or tf32: fetch the row and column from the lanes that hold them, and use FMAs.
template <typename Element>
__forceinline__ float mma_emulated_term(uint32_t a, uint32_t b, float sum) {
  if constexpr (is_same<Element, bf16>) {
    const float2 x = unpack2<bf16>(a), y = unpack2<bf16>(b);
    return fmaf(x.y, y.y, fmaf(x.x, y.x, sum));
  } else {
    return fmaf(__uint_as_float(a & 0xffffe000u), __uint_as_float(b & 0xffffe000u), sum);
  }
}

// Inlined into an unrolled tile matmul, it takes seconds to compile.
template <typename Element>
__noinline__ float4 mma_emulated_call(float4 sums, uint4 operand, uint32_t b0, uint32_t b1) {
  float d[4] = {sums.x, sums.y, sums.z, sums.w};
  const uint32_t a[4] = {operand.x, operand.y, operand.z, operand.w};
  const uint32_t lane = mma_lane();
#pragma unroll 1
  for (int step = 0; step < 8; ++step) {
    const int source = step % 4;
    uint32_t rows[2], columns[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      rows[i] = __shfl_sync(~0u, step < 4 ? a[i] : a[i + 2], lane / 4 * 4 + source);
      columns[i] = __shfl_sync(~0u, step < 4 ? b0 : b1, lane % 4 * 8 + 4 * i + source);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) d[i] = mma_emulated_term<Element>(rows[i / 2], columns[i % 2], d[i]);
  }
  return make_float4(d[0], d[1], d[2], d[3]);
}

template <typename Element>
__forceinline__ void mma_emulated(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const float4 sums = mma_emulated_call<Element>(make_float4(d[0], d[1], d[2], d[3]), make_uint4(a[0], a[1], a[2], a[3]), b0, b1);
  d[0] = sums.x, d[1] = sums.y, d[2] = sums.z, d[3] = sums.w;
}
#endif

// D (16 x 8) += A (16 x 16) B (16 x 8).
template <typename Element>
__forceinline__ void mma_m16n8k16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  static_assert(is_same<Element, f16> || is_same<Element, bf16>, "mma_m16n8k16 multiplies f16 or bf16");
#if __CUDA_ARCH__ >= 800
{% for type in ("f16", "bf16") %}
  if constexpr (is_same<Element, {{ type }}>) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.{{ type }}.{{ type }}.f32 "
                 "{ %0, %1, %2, %3 }, { %4, %5, %6, %7 }, { %8, %9 }, { %0, %1, %2, %3 };"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
{% endfor %}
#else
  if constexpr (is_same<Element, f16>) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                   "{ %0, %1, %2, %3 }, { %4, %5 }, { %6 }, { %0, %1, %2, %3 };"
                   : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                   : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(i ? b1 : b0));
    }
  } else {
    mma_emulated<bf16>(d, a, b0, b1);
  }
#endif
}

// Rounds to tf32's 10 fraction bits, ties away from zero. The matmul itself would truncate.
__forceinline__ uint32_t to_tf32(float value) {
#if __CUDA_ARCH__ >= 800
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
#else
  return value != value ? 0x7fffe000u : (__float_as_uint(value) + 0x1000u) & 0xffffe000u;
#endif
}

// D (16 x 8) += A (16 x 8) B (8 x 8), on results of to_tf32.
__forceinline__ void mma_m16n8k8_tf32(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
               "{ %0, %1, %2, %3 }, { %4, %5, %6, %7 }, { %8, %9 }, { %0, %1, %2, %3 };"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
  mma_emulated<float>(d, a, b0, b1);
#endif
}
