// Copies the slabs of x to a block, a stage at a time.
#pragma once

#include "device/math.cuh"
#include "device/warp.cuh"

namespace decodeops::gemv {

constexpr int kMaxSlabStages = 8;

struct SlabBarriers {
  Barrier full[kMaxSlabStages], free[kMaxSlabStages];

  __device__ void init(int stage, int readers) {
    full[stage].init(kWarpSize);
    free[stage].init(readers);
  }
};

// A ring of stages that several warps read. One of them, the leader, also refills it.
template <int kStageBytes>
class SlabRing {
 public:
  __device__ SlabRing(char* stages, int stage_count, SlabBarriers& barriers, const char* source, int steps,
                      bool leads)
      : stages_(stages),
        barriers_(barriers),
        source_(source),
        stage_count_(stage_count),
        steps_(leads ? steps : 0) {}

  __device__ void start() {
    if (steps_ <= 0) return;
    wait_for_prior_kernels();  // The other warps wait for the slabs, and so for this
    for (int stage = 0; stage < min(stage_count_, steps_); ++stage) copy_next(stage);
  }

  __device__ void acquire() const { barriers_.full[stage_].wait(parity_); }
  __device__ SharedAddress stage() const { return shared_address(stages_) + stage_ * kStageBytes; }

  __device__ void release() {
    __syncwarp();
    if (lane_id() == 0) barriers_.free[stage_].arrive();
    if (copied_ < steps_) refill_behind();
    if (++stage_ == stage_count_) stage_ = 0, parity_ ^= 1;
  }

 private:
  __device__ void copy_next(int stage) {
    copy_block_async(stages_ + stage * kStageBytes, source_ + int64_t{copied_++} * kStageBytes, kStageBytes,
                     barriers_.full[stage]);
  }

  // A deep ring refills the stage before this one, so that the leader seldom has to wait for the others.
  __device__ void refill_behind() {
    const int lag = stage_count_ > 2;
    const bool wraps = stage_ < lag;
    if (wraps && copied_ == stage_count_ && parity_ == 0) return;  // There is none before the first
    const int stage = wraps ? stage_count_ - 1 : stage_ - lag;
    barriers_.free[stage].wait(parity_ ^ wraps);
    copy_next(stage);
  }

  char* const stages_;
  SlabBarriers& barriers_;
  const char* const source_;
  const int stage_count_, steps_;
  int stage_ = 0, parity_ = 0, copied_ = 0;
};

}  // namespace decodeops::gemv
