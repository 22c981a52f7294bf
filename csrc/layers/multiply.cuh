// A math warp's part of a product: the same slab of each stage of its team.
//
// The warp's inputs go from the exchange straight to its registers, so it waits for no other warp, and for
// only the blocks that make those inputs. Its sums take the place of the slab, where the epilogue finds them.
// A warp without a slab leaves zeros.
#pragma once

#include "layers/block.cuh"

namespace decodeops::layers {

// Of a warp's sums for one column.
__device__ inline SharedAddress sums_at(SharedAddress stage, int member, int column) {
  return stage + member * gemv::kSlabRowBytes + column * kRowPitch;
}

template <class Format>
class SlabMultiplier {
  using Scales = typename Format::Scales;
  static constexpr int kRounds = gemv::kSlabRounds<Format>;
  // Weights of 16 bits are read in runs too, so that a lane's inputs are whole chunks.
  static constexpr bool kReadsRuns = Format::kOrder != gemv::Order::dealt;
  // Every slab of these has two scales of 16 bits, so it can pass for the first, whose offsets are constants.
  static constexpr bool kIsUsual =
      std::is_same_v<Format, gemv::Int4<typename Format::Operand, gemv::Int4Layout::usual>>;

 public:
  __device__ SlabMultiplier(const Product& product, const uint4* set, int warp)
      : product_(product), set_(set), warp_(warp), member_(warp % kTeamWarps) {}

  __device__ void run(const Sweep& sweep, TeamRing& ring) const {
    const uint32_t lane = lane_id(),
                   places_offset = pinned(kPlacesOffset + half() * product_.side_bytes + 16 * (lane / 4));
    const uint32_t read_offset =
        pinned(kReadsRuns ? lane / 4 * kRowPitch + lane % 4 * (Format::kWeightBits == 8 ? 32 : 16)
                          : lane % 16 * kRowPitch + lane / 16 * 16);
    const auto offset_of_sums = [&](int lower) {
      return pinned(sums_at(0, 0, lane % 4 * 2) + 4 * product_.call.row_of_quad(lane / 4, lower));
    };
    const uint32_t sums_offsets[] = {offset_of_sums(0), offset_of_sums(1)};
    const auto hand_over = [&](SharedAddress place, const float (&sums)[4]) {
#pragma unroll
      for (int j = 0; j < 4; ++j) store_shared(place + sums_offsets[j / 2] + j % 2 * kRowPitch, sums[j]);
      ring.hand_on();
    };
    const uint4* x_start = set_ + product_.x.offset + 4 * sweep.token;
    const int first = ring.first_of(sweep.tiles * product_.segments), passes = (product_.segments + 1) >> 1;
    Slab of_lane = {}, slab = {};
    LoneColumn column;
    // A turn takes the stages of the pass before `next`.
#pragma unroll 1
    for (int next = 0, left = 0;; ++next) {
      if (next % kWarpSize == 0) of_lane = slab_in(next + lane_id(), first);
      const Slab upcoming = {from_lane(of_lane.bits, next % kWarpSize)};
      const bool alternates = slab.alternates(), has_slab = slab.chunks() > 0;
      const int own = alternates ? member_ % kHalfTeam : member_;
      const auto pass = [&] {
        await(shared().full[ring.stage()], ring.phase());
        hand_over(pinned(sums_at(ring.address(), has_slab ? member_ | kHalfTeam : member_, 0)), {});
        --left;
      };

      if (alternates && member_ >= kHalfTeam && left > 0) pass();
      if (has_slab && left > 0) {
        uint4 x[kRounds];
        if (product_.columns == 1) {
          receive_column(x, column);
        } else {
          receive_columns(x, x_start + x_offset(slab), slab.chunks(), next == 1);
        }
        if (product_.columns == 1 && next < passes) {
          column = column_of(x_start, upcoming);
          if (column.chunk[0].x == kMissing) column.chunk[0] = load_relaxed(column.from);
        }
#pragma unroll 1
        do {
          const int others = alternates ? left - 1 : 0;
#pragma unroll 1
          do {
            const SharedAddress stage = pinned(ring.address()), place = pinned(sums_at(stage, own, 0));
            await(shared().full[ring.stage()], ring.phase());
            gemv::Piece pieces[2];
            load_pieces(pieces, place + read_offset);
            float sums[1][4] = {};
            gemv::multiply_slab<Format>(sums, product_.call, pieces,
                                        find_scales(stage, places_offset, slab.index()),
                                        kIsUsual ? 0 : slab.index(), [&](int round) { return x[round]; });
            __syncwarp();
            hand_over(place, sums[0]);
          } while (--left > others);
          if (left > 0) pass();
        } while (left > 0);
      } else {
        column = column_of(x_start, upcoming);
#pragma unroll 1
        while (left > 0) pass();
      }
      if (next == passes) break;
      slab = upcoming, left = pass_shift(product_, 2 * next) ? sweep.tiles : (sweep.tiles - first + 1) >> 1;
    }
  }

 private:
  // This warp's part of a pass. The lanes work out those of all passes at once, while the warp has no inputs.
  struct Slab {
    uint32_t bits;  // Registers are scarce

    __device__ int chunks() const { return bits & 0x3F; }  // Of x, that it meets
    // The halves of a team take turns at a segment that is short enough, unless the stage has two.
    __device__ bool alternates() const { return bits & 0x40; }
    __device__ int pair() const { return bits >> 7 & 0xFF; }
    __device__ uint32_t index() const { return bits >> 15; }  // Along the row
  };

  __device__ int half() const { return member_ / kHalfTeam & product_.halves_shift; }

  // `first` is the team's, of a pass's stages.
  __device__ Slab slab_in(int pass, int first) const {
    const int segment = 2 * pass + (first & pass_shift(product_, 2 * pass));
    const int turn = product_.row_segments.divide(segment), pair = (turn << product_.halves_shift) + half();
    const int in_row = segment - turn * product_.row_segments.value;
    const bool is_short = product_.row_bytes - in_row * kSegmentBytes <= kSegmentBytes / 2;
    const int index = in_row * kTeamWarps + (is_short ? member_ % kHalfTeam : member_);
    const int chunks = pair < product_.joined_pairs
                           ? max(0, min(4 * kRounds, int(uint32_t(product_.row_bytes) / Format::kWeightBits) -
                                                         4 * kRounds * index))
                           : 0;
    return {uint32_t(index) << 15 | (pair & 0xFF) << 7 | (is_short && !product_.halves_shift) << 6 | chunks};
  }

  __device__ int x_offset(Slab slab) const {
    return 4 * (slab.index() * kRounds * product_.x.columns + slab.pair());
  }

  // Of a slab's rounds, those in which this lane has inputs.
  __device__ static int live_rounds(int chunks) {
    return Format::kOrder == gemv::Order::runs ? (chunks - 4 * quad_lane() + 15) >> 4 << 2 : chunks >> 2;
  }

  __device__ int chunk_of_round(int round) const { return round * product_.x.columns * 4 + quad_lane(); }

  // A chunk for each lane: that of round quad_id(). It may be missing yet.
  struct LoneColumn {
    uint4 chunk[1] = {};
    const uint4* from = nullptr;
  };

  __device__ LoneColumn column_of(const uint4* x_start, Slab slab) const {
    return {{{quad_id() < live_rounds(slab.chunks()) ? kMissing : 0, 0, 0, 0}},
            x_start + (x_offset(slab) + chunk_of_round(quad_id()))};
  }

  // One load a warp polls all of it, and shared memory hands it round.
  __device__ void receive_column(uint4 (&x)[kRounds], LoneColumn column) const {
    const SharedAddress all = shared_address(shared().lone_column[warp_]);
    const SharedAddress to = pinned(all + 16 * lane_id()), first = pinned(all + 16 * quad_lane());
    poll(column.chunk, [&](int) { return column.from; });
    store_shared(to, column.chunk[0]);
    __syncwarp();
#pragma unroll
    for (int round = 0; round < kRounds; ++round) x[round] = load_shared(first + 64 * round);
  }

  // A quad has a column. Polling them all would crowd the weights out of L2's bandwidth, so the warp first
  // `watches` the last one alone.
  __device__ void receive_columns(uint4 (&x)[kRounds], const uint4* inputs, int chunks, bool watches) const {
    const int rounds = live_rounds(chunks);
    const uint4* from = pinned(inputs + chunk_of_round(0) + 4 * quad_id());
    if (watches) {
      uint4 last[1];
      receive(last, inputs + chunk_of_round(quad_id()) + 4 * (product_.columns - 1), 0, quad_id() < rounds);
    }
    receive(x, from, 4 * product_.x.columns, quad_id() < product_.columns ? rounds : 0);
  }

  // The formats' own loads expect swizzled rows, which a copy of whole rows cannot make.
  __device__ static void load_pieces(gemv::Piece (&pieces)[2], SharedAddress first) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t words[4];
      if constexpr (kReadsRuns) {
        const uint4 run =
            load_shared(first + i / 2 * (Format::kWeightBits == 8 ? 16 : 64) + i % 2 * 8 * kRowPitch);
        memcpy(pieces[i / 2].row[i % 2], &run, sizeof(run));
      } else {
        load_matrices(words, first + 32 * i);
        for (int j = 0; j < 4; ++j) pieces[i / 2].row[j % 2][i % 2 * 2 + j / 2] = words[j];
      }
    }
  }

  template <int kLaneBytes>
  __device__ static auto shifted(gemv::GroupScales<kLaneBytes> scales, int slab) {
    for (SharedAddress& row : scales.scales) row += quad_lane() * kLaneBytes + (kIsUsual ? 4 * slab : 0);
    return scales;
  }

  __device__ Scales find_scales(SharedAddress stage, uint32_t places_offset, uint32_t slab) const {
    if constexpr (Scales::kKind == gemv::ScaleKind::groups) {
      struct alignas(16) Places {
        Scales scales;
      };
      return shifted(load_shared<Places>(stage + places_offset).scales, slab);
    } else {
      return Scales(product_.call,
                    {stage + kScalesOffset, {}, int(slab / kTeamWarps) * product_.segment_k_tiles, 0}, 0);
    }
  }

  const Product& product_;
  const uint4* const set_;
  const int warp_, member_;
};

}  // namespace decodeops::layers
