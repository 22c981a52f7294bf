// How a block comes by its agendas without waiting for them.
#pragma once

#include "attention/schedule.cuh"

namespace decodeops::attention {

__device__ inline void wait_for_inputs() {
  wait_for_prior_kernels();
  let_next_kernel_start();  // Only now: merge_splits reads the lengths before its own wait
}

// The first agenda is a guess, from the lengths as they stand while earlier kernels still run. Work starts
// on it as soon as they end, and one warp, which "plans", checks it meanwhile. A wrong guess writes nothing,
// and is followed by the true agenda. It lies in shared memory.
struct Plan {
  Agenda guess, agenda;
  Barrier guess_checked;
  bool guess_holds;

  __device__ void init() { guess_checked.init_unfenced(kWarpSize); }

  // Makes the guess, meets the block's other warps at sync_warps(), and makes the first true agenda. The warp
  // that plans must be among those that wait for the inputs here.
  __device__ Line draw_up(const DecodeCall& call, int worker, int first_row, bool plans, bool waits) {
    Line line;
#pragma unroll 1
    for (int is_guess = 1; is_guess >= 0; --is_guess) {
      if (!is_guess) sync_warps();
      if (!is_guess && waits) wait_for_inputs();
      if (!plans) continue;
      line = Line::near_share(call, worker);
      (is_guess ? guess : agenda).fill(call, line, worker, first_row);
    }
    return line;
  }

  __device__ void check_guess() {
    __syncwarp();
    const bool same = agenda.equals(guess);
    if (lane_id() == 0) guess_holds = same;
    guess_checked.arrive();
  }

  __device__ bool is_guess(const Agenda& which) const { return &which == &guess; }

  __device__ bool holds(const Agenda& which) {
    guess_checked.wait(0);
    return !is_guess(which) || guess_holds;
  }

  // By every warp of the block. `work` also learns how many segments came before.
  template <class Work, class Refill>
  __device__ void for_each_agenda(Work work, Refill refill) {
    const Agenda* current = &guess;
    for (int first = 0;; current = &agenda) {
      work(*current, first);
      const bool is_done = uniform(holds(*current));
      if (is_done && uniform(current->is_last)) return;
      first += current->count;
      sync_warps();
      if (is_done) refill();
      sync_warps();
    }
  }
};

}  // namespace decodeops::attention
