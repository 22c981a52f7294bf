// One warp's stream in the strip kernel. x travels through the same ring as the weights, in units like
// theirs.
#pragma once

#include "device/byte_ptx.cuh"
#include "gemv/stream.cuh"

namespace decodeops::gemv {

constexpr int kStripStageBytes = kUnitBytes + 128;  // A unit of x brings its scales

// A panel is cut into tiles of 16 rows and strips of 128 inputs. Teams of warps take turns at the tiles. A
// team's members take turns at the strips, along with those in the other blocks of the cluster.
struct StripCall : Problem {
  int panel_rows = 0, tiles = 0;
  int teams = 0, splits = 0;
  Divisor members;
  int strip_step = 0;         // The bytes from one of a warp's strips to the next
  Divisor tile_quads;         // A tile's sums, in fours
  bool writes_pairs = false;  // Of 16-bit outputs, without a fusion

  // Shared memory holds the rings, each member's sums, those that other blocks send, the rows' affine maps
  // and a barrier, in this order.
  int sums_bytes = 0;  // Of one member, or from one block
  int sums_offset = 0, inbox_offset = 0, affine_offset = 0, barrier_offset = 0;
};

// A warp's share of the work.
struct StripShare {
  int batch, first_row, rows;  // Of the panel
  int first_tile, first_strip;
};

// What goes on the sums of a strip.
struct StripScales {
  float upper = 1, lower = 1;  // Of the lane's two rows of x
  float block = 1;             // Lane i has that of the i-th block of weights that the panel meets
};

// A place in a warp's stream. For each of its strips that has kXUnits of x, and then a unit for each of its
// tiles.
template <int kXUnits>
struct StripPlace {
  int byte;             // Where the strip starts in a row
  int tile = -kXUnits;  // Negative for a unit of x

  __device__ bool is_x() const { return tile < 0; }
  __device__ int x_unit() const { return kXUnits == 1 ? 0 : tile + kXUnits; }

  __device__ void advance(const StripCall& call, const StripShare& share) {
    tile = tile == -1 ? share.first_tile : kXUnits > 1 && is_x() ? tile + 1 : tile + call.teams;
    if (tile * kUnitRows >= share.rows) tile = -kXUnits, byte += call.strip_step;
  }
};

// Few warps must keep memory busy, so whatever can be is worked out once, and before the wait.
template <int kXUnits, int kStages>
class StripStream {
  using Place = StripPlace<kXUnits>;

 public:
  using Words = WordRuns<true>;
  static constexpr int kRingBytes = kStages * kStripStageBytes;

  __device__ StripStream(const StripCall& call, const StripShare& share, SharedAddress ring)
      : call_(call), share_(share), ring_(ring), ahead_(first()) {
    const int row = lane_id() / 8, byte = lane_id() % 8 * 16;
    copy_ring_ = pinned(ring + UnitTile::offset(row, lane_id() % 8));
    scale_offset_ = pinned(kUnitBytes + lane_id() * sizeof(float) - UnitTile::offset(row, lane_id() % 8));
    live_bytes_ = pinned(call.k - byte), live_x_rows_ = pinned(call.m - row),
    live_rows_ = pinned(share.rows - row);
    x_ = pinned(static_cast<const uint8_t*>(call.x.data) + share.batch * call.x.stride[0] +
                row * call.x.stride[1] + byte);
    weights_ = pinned(&element_at(call.weight, share.batch, share.first_row + row) + byte);

    // The first 16 lanes fetch the scales of x, and the next those of the blocks.
    const auto& [of_blocks, of_x, x_type] = call.bytes;
    const bool is_of_x = lane_id() < kUnitRows;
    const int block = share.first_row / kScaleBlock + lane_id() - kUnitRows;
    const bool has_block = of_blocks.data && block * kScaleBlock < share.first_row + share.rows;
    live_scales_ = pinned(is_of_x ? call.m - lane_id() : has_block);
    scale_ = pinned(is_of_x ? &element_at(of_x, share.batch, lane_id(), 0)
                            : &element_at(of_blocks, share.batch, block, 0));
    scale_stride_ = is_of_x ? of_x.stride[2] : of_blocks.stride[2];
  }

  // Waits for the kernels before. Constant weights leave ahead of that, in a first pass over the stages.
  __device__ void start() {
#pragma unroll 1
    for (bool has_waited = !call_.constant_weights;; has_waited = true) {
      if (has_waited) wait_for_prior_kernels(), let_next_kernel_start();
#pragma unroll 1
      for (SharedAddress stage = 0, to = copy_ring_; stage < kStages; ++stage, to += kStripStageBytes) {
        request(to, has_waited, has_waited != call_.constant_weights);
        if (has_waited) commit_copies();
      }
      if (has_waited) return;
      ahead_ = first();
    }
  }

  // Calls take_x(unit, words, scales) and take_weights(tile, whether the strip is the first, words).
  template <class TakeX, class TakeWeights>
  __device__ void for_each(TakeX take_x, TakeWeights take_weights) {
    const uint32_t read_offset = pinned(Words::lane_offset());
    const int first_byte = pinned(first().byte);
    SharedAddress stage = ring_, to = copy_ring_;
#pragma unroll 1
    for (Place place = first(); place.byte < call_.k; place.advance(call_, share_)) {
      wait_for_copies<kStages - 1>();
      __syncwarp();
      const Words words(stage + read_offset);
      const StripScales scales = place.is_x() ? read_scales(stage) : StripScales();
      __syncwarp();
      request(to, true, true);
      commit_copies();
      stage += kStripStageBytes, to += kStripStageBytes;
      if (stage == ring_ + kRingBytes) stage = ring_, to = copy_ring_;
      place.is_x() ? take_x(place.x_unit(), words, scales)
                   : take_weights(place.tile, place.byte == first_byte, words);
    }
  }

 private:
  __device__ Place first() const { return {share_.first_strip * kUnitRowBytes}; }

  __device__ void request(SharedAddress to, bool wants_x, bool wants_weights) {
    if (ahead_.byte >= call_.k) return;
    if (ahead_.is_x() && wants_x) request_x(to);
    if (!ahead_.is_x() && wants_weights) request_weights(to);
    ahead_.advance(call_, share_);
  }

  // Spare rows stay as they are: a row of A reaches no other row of the product.
  __device__ void request_x(SharedAddress to) const {
    const int first_m = ahead_.x_unit() * kUnitRows;
    const uint8_t* from = x_ + first_m * call_.x.stride[1] + static_cast<uint32_t>(ahead_.byte);
#pragma unroll
    for (int i = 0; i < kUnitRows; i += 4, from += 4 * call_.x.stride[1]) {
      if (first_m + i < live_x_rows_)
        copy_async<16>(UnitTile::skip_rows(to, i), from, ahead_.byte < live_bytes_);
    }
    const uint32_t strip = static_cast<uint32_t>(ahead_.byte) / kUnitRowBytes;
    const float* scale = scale_ + strip * scale_stride_ + first_m * call_.bytes.x_scales.stride[1];
    if (first_m < live_scales_) copy_word_async(to + scale_offset_, scale, true);
  }

  __device__ void request_weights(SharedAddress to) const {
    const uint32_t first_row = ahead_.tile * kUnitRows;
    const int live_rows = ahead_.byte < live_bytes_ ? live_rows_ - first_row : 0;
    const uint8_t* from = weights_ + first_row * call_.weight.stride[1] + static_cast<uint32_t>(ahead_.byte);
#pragma unroll
    for (int i = 0; i < kUnitRows; i += 4, from += 4 * call_.weight.stride[1])
      stream_async(UnitTile::skip_rows(to, i), from, i < live_rows);
  }

  // The blocks' scales come with the first unit of x.
  __device__ StripScales read_scales(SharedAddress stage) const {
    const auto entry = [&](int i) { return load_shared<float>(stage + kUnitBytes + i * sizeof(float)); };
    return {entry(quad_id()), entry(quad_id() + 8),
            call_.bytes.block_scales.data ? entry(kUnitRows + lane_id() % 16) : 1};
  }

  const StripCall& call_;
  const StripShare share_;
  const SharedAddress ring_;
  Place ahead_;  // The next to request

  // The lane's part of a copy, in the first strip of the panel's first tile, and how far it can go from
  // there.
  SharedAddress copy_ring_;
  uint32_t scale_offset_;  // From where its part of a unit goes
  const uint8_t *x_, *weights_;
  const float* scale_;
  int64_t scale_stride_;
  int live_bytes_, live_x_rows_, live_rows_, live_scales_;
};

}  // namespace decodeops::gemv
