// Philox4x32-10. Element i uses the counter (i, offset) and the key `seed`, so a draw does not depend on the tiling.
__device__ uint64_t philox_launches;

struct Philox {
  uint64_t key, offset;

  // `seed.fresh` is 0 for a key that is passed by value. Above 1 it is the address of a key that a framework drew on
  // the device. At 1 each warp takes a new number from a counter on the device, which a graph's replays advance too.
  // So build one Philox per thread, and draw each element in one place only.
  __forceinline__ Philox(Seed seed, uint64_t first_offset = 0) : key(seed.key), offset(first_offset) {
    if (seed.fresh > 1) {
      key = *reinterpret_cast<const uint64_t*>(seed.fresh);
    } else if (seed.fresh) {
      uint32_t lane;
      asm("mov.u32 %0, %%laneid;" : "=r"(lane));
      const uint32_t lanes = __activemask(), leader = __ffs(lanes) - 1;
      const uint64_t ticket = lane == leader ? atomicAdd(&philox_launches, 1ull) : 0;
      key += __shfl_sync(lanes, ticket, leader);
    }
  }

  // The same with one number for a one-dimensional block, all of which calls it once. Every number is an atomic on one
  // address, and a large grid would queue for microseconds.
  static __forceinline__ Philox for_block(Seed seed, uint64_t offset = 0) {
    if (seed.fresh == 1) {
      __shared__ uint64_t ticket;
      if (threadIdx.x == 0) ticket = atomicAdd(&philox_launches, 1ull);
      __syncthreads();
      seed.key += ticket, seed.fresh = false;
    }
    return Philox(seed, offset);
  }

  __forceinline__ uint32_t bits(uint64_t i) const {
    uint32_t c0 = i, c1 = i >> 32, c2 = offset, c3 = offset >> 32, k0 = key, k1 = key >> 32;
#pragma unroll
    for (int round = 0; round < 10; ++round) {
      const uint64_t a = uint64_t(c0) * 0xD2511F53u, b = uint64_t(c2) * 0xCD9E8D57u;
      c0 = uint32_t(b >> 32) ^ c1 ^ k0, c1 = b;
      c2 = uint32_t(a >> 32) ^ c3 ^ k1, c3 = a;
      k0 += 0x9E3779B9u, k1 += 0xBB67AE85u;
    }
    return c0;
  }

  // Strictly between 0 and 1, whatever the bits.
  static __forceinline__ float to_uniform(uint32_t bits) { return float(2 * (bits >> 9) + 1) * 0x1p-24f; }
  __forceinline__ float uniform(uint64_t i) const { return to_uniform(bits(i)); }
};
