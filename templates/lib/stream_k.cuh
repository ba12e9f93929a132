{% include "lib/handoff.cuh" %}
// Evens out a grid whose blocks each hold a multiprocessor for a whole job, so that its last wave is as full as the rest.
//
// One wave's worth of jobs is cut in two, each a little later than the one before, so multiprocessors come free at an
// even pace. The jobs left over take the earliest. Then come the second legs, longest first, and all end together.
//
// Blocks draw their legs from a counter, so a second leg only ever waits for a block that is already running.
struct Leg {
  uint32_t job, first, end;  // its steps of the job
  uint32_t* baton;           // counts the warps that have left their state for the second leg; null for a whole job
  bool second;

  // The whole block calls it. `counters` starts as 1 + `cuts` zeros, and the grid has `jobs + cuts` blocks.
  __forceinline__ Leg(uint32_t* counters, uint32_t jobs, uint32_t cuts, uint32_t steps, uint32_t& mailbox) {
    if (threadIdx.x == 0) mailbox = atomicAdd(counters, 1u);
    __syncthreads();
    const uint32_t ticket = __shfl_sync(~0u, mailbox, 0);
    const uint32_t first_cut = (jobs / cuts - 1) * cuts;  // earlier waves stay in step, and share their loads in L2
    second = ticket >= jobs;
    job = second ? ticket - jobs + first_cut : ticket;
    const uint32_t cut = job - first_cut, place = steps / cuts * cut + steps % cuts * cut / cuts;
    baton = cut < cuts ? counters + 1 + cut : nullptr;
    first = second ? place : 0;
    end = baton && !second ? place : steps;
  }

  // Each of the `warps` warps that hold state calls these: to load the state, and after it stores it.
  __forceinline__ const float* take_over(uint32_t warps, const float* state) const {
    if (second) while (load_acquire(baton) < warps) {}
    return after_acquire(state);
  }
  __forceinline__ void hand_on() const {
    __syncwarp();
    if (baton && !second && threadIdx.x % 32 == 0) add_release(baton, 1u);
  }
};
