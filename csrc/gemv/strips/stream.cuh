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
  bool writes_quads = false;  // Four 16-bit outputs at once, without a fusion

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

// What a lane copies of x and the scales, for the first strip.
class StripXSource {
 public:
  StripXSource() = default;

  // The first 16 lanes fetch the scales of x, and the next those of the blocks.
  __device__ StripXSource(const StripCall& call, const StripShare& share) {
    const int row = lane_id() / 8;
    live_rows_ = pinned(call.m - row);
    x_ = pinned(static_cast<const uint8_t*>(call.x.data) + share.batch * call.x.stride[0] +
                row * call.x.stride[1] + lane_id() % 8 * 16);
    const bool is_of_x = lane_id() < kUnitRows;
    const Strided<const float, 3>& scales = is_of_x ? call.bytes.x_scales : call.bytes.block_scales;
    const int scale_row = is_of_x ? lane_id() : share.first_row / kScaleBlock + lane_id() - kUnitRows;
    live_scales_ = pinned(is_of_x ? call.m - lane_id()
                                  : scales.data && scale_row * kScaleBlock < share.first_row + share.rows);
    scale_ = pinned(&element_at(scales, share.batch, scale_row, 0));
    scale_stride_ = scales.stride[2];
    scale_offset_ = pinned(kUnitBytes + lane_id() * sizeof(float) - UnitTile::offset(row, lane_id() % 8));
  }

  // Spare rows stay as they are: a row of A reaches no other row of the product.
  __device__ void request(const StripCall& call, SharedAddress to, int unit, uint32_t byte,
                          bool is_live) const {
    const int first_m = unit * kUnitRows;
    const uint8_t* from = x_ + first_m * call.x.stride[1] + byte;
#pragma unroll
    for (int i = 0; i < kUnitRows; i += 4, from += 4 * call.x.stride[1]) {
      if (first_m + i < live_rows_) copy_async<16>(UnitTile::skip_rows(to, i), from, is_live);
    }
    const float* scale =
        scale_ + byte / kUnitRowBytes * scale_stride_ + first_m * call.bytes.x_scales.stride[1];
    if (first_m < live_scales_) copy_word_async(to + scale_offset_, scale, true);
  }

 private:
  const uint8_t* x_;
  const float* scale_;
  int64_t scale_stride_;
  int live_rows_, live_scales_;  // From the lane's first on
  uint32_t scale_offset_;        // From where its part of a unit goes
};

// A tile's rows are dealt to a unit's so that each lane's four sums are of neighbouring outputs: MMA h of the
// two has rows 4q + 2h and the next in its columns 2q and 2q + 1.
template <int kXUnits, int kStages>
class StripStream {
  using Place = StripPlace<kXUnits>;

 public:
  using Words = WordRuns<true>;
  static constexpr int kRingBytes = kStages * kStripStageBytes;

  __device__ StripStream(const StripCall& call, const StripShare& share, SharedAddress ring)
      : call_(call), share_(share), ring_(ring), ahead_(first()) {
    const int row = lane_id() / 16 * 4 + lane_id() / 8 % 2, byte = lane_id() % 8 * 16;
    copy_ring_ = pinned(ring + UnitTile::offset(lane_id() / 8, lane_id() % 8));
    live_bytes_ = pinned(call.k - byte), live_rows_ = pinned(share.rows - row);
    weights_ = pinned(&element_at(call.weight, share.batch, share.first_row + row) + byte);
  }

  // Waits for the kernels before. The first weights go ahead of x, whose addresses take longer to work out,
  // and constant ones also ahead of the wait.
  __device__ void start() {
    if (!call_.constant_weights) wait_for_prior_kernels();
    const int early_stages = call_.constant_weights ? kStages : kXUnits + 1;
    Place early = {ahead_.byte, share_.first_tile};
#pragma unroll 1
    for (int stage = kXUnits; stage < early_stages && early.byte < call_.k; ++stage) {
      if (!early.is_x()) request_weights(copy_ring_ + stage * kStripStageBytes, early);
      early.advance(call_, share_);
    }
    x_ = {call_, share_};
    wait_for_prior_kernels();
    let_next_kernel_start();
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage)
      request(copy_ring_ + stage * kStripStageBytes, stage >= early_stages);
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
      request(to, true);
      stage += kStripStageBytes, to += kStripStageBytes;
      if (stage == ring_ + kRingBytes) stage = ring_, to = copy_ring_;
      place.is_x() ? take_x(place.x_unit(), words, scales)
                   : take_weights(place.tile, place.byte == first_byte, words);
    }
  }

 private:
  // The last panel may have no tile for this warp.
  __device__ Place first() const {
    return {share_.first_tile * kUnitRows < share_.rows ? share_.first_strip * kUnitRowBytes : call_.k};
  }

  // Commits a group even after the last unit, so that the wait can always be for a fixed number.
  __device__ void request(SharedAddress to, bool wants_weights) {
    if (ahead_.byte < call_.k) {
      if (ahead_.is_x()) {
        x_.request(call_, to, ahead_.x_unit(), ahead_.byte, ahead_.byte < live_bytes_);
      } else if (wants_weights) {
        request_weights(to, ahead_);
      }
      ahead_.advance(call_, share_);
    }
    commit_copies();
  }

  __device__ void request_weights(SharedAddress to, Place place) const {
    const uint32_t first_row = place.tile * kUnitRows;
    const int live_rows = place.byte < live_bytes_ ? live_rows_ - first_row : 0;
    const uint8_t* from = weights_ + first_row * call_.weight.stride[1] + static_cast<uint32_t>(place.byte);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = i % 2 * 8 + i / 2 * 2;
      stream_async(UnitTile::skip_rows(to, 4 * i), from + row * call_.weight.stride[1], row < live_rows);
    }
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

  StripXSource x_;

  // The lane's part of a copy, in the first strip of the panel's first tile, and how far it can go from
  // there.
  SharedAddress copy_ring_;
  const uint8_t* weights_;
  int live_bytes_, live_rows_;
};

}  // namespace decodeops::gemv
