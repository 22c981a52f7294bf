// How a block comes by its agendas without waiting for them.
#pragma once

#include "attention/schedule.cuh"

namespace decodeops::attention {

// The first agenda may be a guess, from the lengths as they stand while earlier kernels still run. Work
// starts on it as soon as they end, and the one warp that "plans" checks it meanwhile. A wrong guess writes
// nothing, and is followed by the true agenda. It lies in shared memory.
template <bool kGuesses>
struct Plan {
  Agenda agendas[1 + kGuesses];  // The true one comes first
  Line line;                     // Where the next one starts
  Barrier guess_checked;
  bool guess_holds;

  // By every warp of the block, which all meet here once. Those that do not plan have not yet waited for
  // earlier kernels.
  __device__ void draw_up(const DecodeCall& call, Place place, bool plans) {
    if (!plans) return sync_warps();
#pragma unroll 1
    for (int is_guess = kGuesses; is_guess >= 0; --is_guess) {
      if (!is_guess) wait_for_prior_kernels();
      fill(agendas[is_guess], call, Line::near_share(call, place.worker), place);
      if (is_guess == kGuesses) sync_warps();
    }
    if constexpr (kGuesses) {
      const bool same = agendas[0].equals(agendas[1]);
      if (lane_id() == 0) guess_holds = same;
      guess_checked.arrive();
    }
    announce(call, place);
  }

  __device__ void init() { guess_checked.init_unfenced(kWarpSize); }

  __device__ bool holds(const Agenda& agenda) {
    if (kGuesses) guess_checked.wait(0);
    return &agenda == agendas || guess_holds;
  }

  // By every warp of the block. `work` also learns how many segments came before.
  template <class Work>
  __device__ void for_each_agenda(const DecodeCall& call, Place place, bool plans, Work work) {
    const Agenda* current = &agendas[kGuesses];
    for (int first = 0;; current = agendas) {
      work(*current, first);
      const bool is_done = uniform(holds(*current));
      if (is_done && uniform(current->is_last)) return;
      first += current->count;
      sync_warps();
      if (is_done && plans) fill(agendas[0], call, line, place), announce(call, place);
      sync_warps();
    }
  }

 private:
  __device__ void fill(Agenda& agenda, const DecodeCall& call, Line from, Place place) {
    agenda.fill(call, from, place.worker, place.first_row);
    if (lane_id() == 0) line = from;
    __syncwarp();
  }

  // merge_splits reads the split requests before its own wait, so it may start only once they are visible.
  __device__ void announce(const DecodeCall& call, Place place) const {
    if (call.split_requests && place.kv_head == 0 && place.first_row == 0) {
      if (!uniform(agendas[0].is_last)) return;
      if (lane_id() < 2) call.split_requests[2 * place.worker + lane_id()] = agendas[0].splits[lane_id()];
      __threadfence();
      __syncwarp();
    }
    let_next_kernel_start();
  }
};

}  // namespace decodeops::attention
