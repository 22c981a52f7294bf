// One warp's stream in the strip kernel. A stage of its ring holds a strip: a unit of x, and then a unit
// of weights for each tile.
#pragma once

#include "gemv/strips/sources.cuh"

namespace decodeops::gemv {

// Every unit is a group of copies, even one that does not exist, so that the wait can be for a fixed number.
template <int kTiles>
class StripStream {
  static constexpr int kStages = strip_stages(kTiles);

 public:
  using Words = WordRuns<true>;

  __device__ StripStream(const StripCall& call, const Panel& panel, int first_byte, SharedAddress ring)
      : call_(call),
        rows_(panel.rows),
        first_byte_(first_byte),
        live_bytes_(pinned(call.k - lane_id() % 8 * 16)),
        ring_(ring),
        copy_offset_(pinned(RowSource<true>::lane_offset())),
        weights_(&element_at(call.weight, panel.batch, panel.first_row), call.weight.stride[1], panel.rows),
        x_(static_cast<const uint8_t*>(call.x.data) + panel.batch * call.x.stride[0], call.x.stride[1],
           call.m),
        scales_(call, panel) {}

  __device__ void start() const {
    int byte = first_byte_;
#pragma unroll 1
    for (SharedAddress stage = ring_; stage != ring_ + call_.ring_bytes;
         stage += call_.stage_bytes, byte += call_.strip_step) {
      request_x(stage, byte);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) request_weights(stage, tile, byte);
    }
  }

  // For each strip, calls take_x(words, scales) and then take_weights(tile, words).
  template <class TakeX, class TakeWeights>
  __device__ void for_each(TakeX take_x, TakeWeights take_weights) const {
    const uint32_t read_offset = pinned(Words::lane_offset());
    SharedAddress stage = ring_;
#pragma unroll 1
    for (int byte = first_byte_; byte < call_.k; byte += call_.strip_step) {
      const int ahead = byte + kStages * call_.strip_step;
      // Its prefetch keeps memory busy once we have no more requests.
      if (ahead >= call_.k) let_next_kernel_start();
      const Words x = take(stage + read_offset);
      const StripScales scales = scales_.read(stage);
      __syncwarp();
      request_x(stage, ahead);
      take_x(x, scales);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        if (!has(tile)) {
          commit_copies();
          continue;
        }
        const Words words = take(weight_unit(stage, tile) + read_offset);
        __syncwarp();
        request_weights(stage, tile, ahead);
        take_weights(tile, words);
      }
      stage += call_.stage_bytes;
      if (stage == ring_ + call_.ring_bytes) stage = ring_;
    }
    let_next_kernel_start();  // For a warp without strips
  }

 private:
  __device__ static SharedAddress weight_unit(SharedAddress stage, int tile) {
    return stage + kStripXUnitBytes + tile * kUnitBytes;
  }

  __device__ bool has(int tile) const { return tile == 0 || tile * kUnitRows < rows_; }

  __device__ static Words take(SharedAddress source) {
    wait_for_copies<kStages * (1 + kTiles) - 1>();
    __syncwarp();
    return Words(source);
  }

  __device__ void request_x(SharedAddress stage, int byte) const {
    if (byte < call_.k) {
      x_.request(stage + copy_offset_, 0, byte, byte < live_bytes_);
      scales_.request(stage, byte);
    }
    commit_copies();
  }

  __device__ void request_weights(SharedAddress stage, int tile, int byte) const {
    if (byte < call_.k && has(tile))
      weights_.request(weight_unit(stage + copy_offset_, tile), tile, byte, byte < live_bytes_);
    commit_copies();
  }

  const StripCall& call_;
  const int rows_, first_byte_, live_bytes_;
  const SharedAddress ring_;
  const uint32_t copy_offset_;
  const RowSource<true> weights_;
  const RowSource<false> x_;
  const ScaleSource scales_;
};

}  // namespace decodeops::gemv
