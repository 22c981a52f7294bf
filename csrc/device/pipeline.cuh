// A ring of stages in shared memory, which producer warps fill and consumer warps read.
#pragma once

#include "device/warp.cuh"

namespace decodeops {

template <int kMaxStages>
struct PipelineBarriers {
  Barrier full[kMaxStages], empty[kMaxStages];

  __device__ void init_stage(int stage, int full_arrivals, int empty_arrivals) {
    full[stage].init_unfenced(full_arrivals), empty[stage].init_unfenced(empty_arrivals);
  }

  // All of them, by `warps` warps, before a fence and a barrier of the whole block. They share the work,
  // since a warp sets up one barrier at a time, in 30 ns each.
  __device__ void init(int stages, int full_arrivals, int empty_arrivals, int warp,
                       int warps = warp_count()) {
#pragma unroll 1
    for (int i = warp; i < 2 * stages && lane_id() == 0; i += warps)
      (i % 2 ? empty : full)[i / 2].init_unfenced(i % 2 ? empty_arrivals : full_arrivals);
  }
};

// A thread's place in the ring. It visits every `step`th stage, in order. The step divides the stages.
template <int kMaxStages>
class Pipeline {
 public:
  __device__ Pipeline(PipelineBarriers<kMaxStages>& barriers, int stages, int first = 0, int step = 1)
      : barriers_(barriers), stages_(stages), first_(first), step_(step), stage_(first) {}

  __device__ int stage() const { return stage_; }
  __device__ int phase() const { return phase_; }
  __device__ Barrier& full() const { return barriers_.full[stage_]; }

  // Calls fill(stage, barrier) once the stage is empty. That starts the copies, which arrive at the barrier.
  template <class Fill>
  __device__ void produce(Fill fill) {
    wait_until_empty();
    fill(stage_, full());
    advance();
  }

  __device__ void wait_until_empty() const { barriers_.empty[stage_].wait(phase_ ^ 1); }
  __device__ void wait_until_full() const { barriers_.full[stage_].wait(phase_); }

  __device__ bool is_next_full() const {
    Pipeline next = *this;
    next.advance();
    return next.full().has_ended(next.phase_);
  }

  // By a whole consumer warp, after its last read.
  __device__ void release() {
    __syncwarp();
    if (lane_id() == 0) barriers_.empty[stage_].arrive();
    advance();
  }

  // For a stage that the lanes have read with plain loads. Each arrives for itself, because racecheck does
  // not see that one lane speaks for its warp.
  __device__ void release_by_lanes() {
    barriers_.empty[stage_].arrive();
    advance();
  }

  // Of any stage, which another block may write to as well. `others` is from empty_barriers_in().
  __device__ void release(int stage, SharedAddress others, bool in_both_blocks) const {
    arrive_as_warp(barriers_.empty[stage], others + stage * sizeof(Barrier), in_both_blocks);
  }

  __device__ SharedAddress empty_barriers_in(int block) const {
    return from_lane(in_block(shared_address(barriers_.empty), block), 0);
  }

  // A consumer that holds several stages waits with one Pipeline, and releases them with another.
  __device__ void advance() {
    if ((stage_ += step_) >= stages_) stage_ = first_, phase_ ^= 1;
  }

  // For a step that need not divide the stages. A consumer then misses some of a barrier's phases, so it must
  // wait_until_empty() before it waits for its own.
  __device__ void advance_unevenly() {
    if ((stage_ += step_) >= stages_) stage_ -= stages_, phase_ ^= 1;
  }

 private:
  PipelineBarriers<kMaxStages>& barriers_;
  const int stages_, first_, step_;
  int stage_, phase_ = 0;
};

}  // namespace decodeops
