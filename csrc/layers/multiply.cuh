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

 public:
  __device__ SlabMultiplier(const Product& product, const uint4* set, int warp)
      : product_(product), set_(set), warp_(warp), member_(warp % kTeamWarps) {}

  __device__ void run(const Sweep& sweep, TeamRing& ring) const {
    const uint32_t lane = lane_id(),
                   places_offset = pinned(kPlacesOffset + half() * product_.side_bytes + 16 * (lane / 4));
    const uint32_t read_offset =
        pinned(kReadsRuns ? lane / 4 * kRowPitch + lane % 4 * (Format::kWeightBits == 8 ? 32 : 16)
                          : lane % 16 * kRowPitch + lane / 16 * 16);
    const uint32_t sums_offset =
        pinned(sums_at(0, 0, lane % 4 * 2) + 4 * product_.call.row_of_quad(lane / 4, 0));
    const auto hand_over = [&](int place, const float (&sums)[4]) {
      const SharedAddress to = sums_at(ring.address(), place, 0) + sums_offset;
#pragma unroll
      for (int j = 0; j < 4; ++j)
        store_shared(to + j % 2 * kRowPitch + 4 * product_.call.row_of_quad(0, j / 2), sums[j]);
      ring.arrive(shared().used);
    };
    const uint4* x_start = set_ + product_.x.offset + 4 * product_.pairs_per_column.divide(sweep.pair);
    LoneColumn ahead;
#pragma unroll 1
    for (int first_segment = 0; first_segment < product_.segments; first_segment += 2) {
      const int shift = pass_shift(product_, first_segment), stages = sweep.tiles << shift;
      const int first = ring.first_of(stages);
      const Slab slab = slab_in(first_segment + (first & shift));
      // The halves of a team take turns at a segment that is short enough, unless the stage has two.
      const bool alternates = slab.is_short && !product_.halves_shift, has_slab = slab.exists;
      const int own = alternates ? member_ % kHalfTeam : member_;
      int left = (stages - first + 1) >> 1;
      const auto pass = [&] {
        await(shared().full[ring.stage()], ring.phase());
        hand_over(has_slab ? member_ | kHalfTeam : member_, {});
        --left;
      };

      if (alternates && member_ >= kHalfTeam && left > 0) pass();
      if (has_slab && left > 0) {
        uint4 x[kRounds];
        if (product_.columns == 1) {
          receive_column(x, x_start, slab, ahead);
          const int next = first_segment + 2;
          if (next < product_.segments)
            ahead = fetch_column(x_start, slab_in(next + (first & pass_shift(product_, next))));
        } else {
          receive_columns(x, x_start, slab.index, first_segment == 0);
        }
#pragma unroll 1
        do {
          const SharedAddress stage = ring.address();
          await(shared().full[ring.stage()], ring.phase());
          gemv::Piece pieces[2];
          load_pieces(pieces, sums_at(stage, own, 0) + read_offset);
          float sums[1][4] = {};
          gemv::multiply_slab<Format>(sums, product_.call, pieces,
                                      find_scales(stage, places_offset, slab.index / uint32_t{kTeamWarps}),
                                      slab.index, [&](int round) { return x[round]; });
          __syncwarp();
          hand_over(own, sums[0]);
          if (--left > 0 && alternates) pass();
        } while (left > 0);
      }
#pragma unroll 1
      while (left > 0) pass();
    }
  }

 private:
  static constexpr int kHalfTeam = kTeamWarps / 2;

  // This warp's part of a segment.
  struct Slab {
    int segment, pair, index;  // The index counts along the row
    bool is_short, exists;
  };

  __device__ int half() const { return member_ / kHalfTeam & product_.halves_shift; }

  __device__ Slab slab_in(int segment) const {
    const int turn = product_.row_segments.divide(segment), pair = (turn << product_.halves_shift) + half();
    const int in_row = segment - turn * product_.row_segments.value;
    const bool is_short = product_.row_bytes - in_row * kSegmentBytes <= kSegmentBytes / 2;
    const int index = in_row * kTeamWarps + (is_short ? member_ % kHalfTeam : member_);
    return {segment, pair, index, is_short,
            index * gemv::kSlabRowBytes < product_.row_bytes && pair < product_.joined_pairs};
  }

  // A chunk for each lane: that of round quad_id(). It may be missing yet.
  struct LoneColumn {
    uint4 chunk[1] = {};
    int segment = -1;
  };

  // Of a slab, those in which this lane has inputs.
  __device__ int live_rounds(int slab) const {
    const int chunks = (product_.call.k >> 3) - slab * kRounds * 4;
    return min(kRounds,
               Format::kOrder == gemv::Order::runs ? (chunks - 4 * quad_lane() + 15) >> 4 << 2 : chunks >> 2);
  }

  __device__ const uint4* chunk_of_round(const uint4* x_start, int slab, int round) const {
    return x_start + ((slab * kRounds + round) * product_.x.columns * 4 + quad_lane());
  }

  __device__ LoneColumn fetch_column(const uint4* x_start, const Slab& slab) const {
    LoneColumn column;
    column.segment = slab.segment;
    if (slab.exists && quad_id() < live_rounds(slab.index))
      column.chunk[0] = load_relaxed(chunk_of_round(x_start + 4 * slab.pair, slab.index, quad_id()));
    return column;
  }

  // One load a warp polls all of it, and shared memory hands it round.
  __device__ void receive_column(uint4 (&x)[kRounds], const uint4* x_start, const Slab& slab,
                                 LoneColumn column) const {
    if (column.segment != slab.segment)
      column.chunk[0] = {quad_id() < live_rounds(slab.index) ? kMissing : 0, 0, 0, 0};
    const uint4* from = chunk_of_round(x_start + 4 * slab.pair, slab.index, quad_id());
    const SharedAddress all = shared_address(shared().lone_column[warp_]);
    const SharedAddress to = pinned(all + 16 * lane_id()), first = pinned(all + 16 * quad_lane());
    poll(column.chunk, [&](int) { return from; });
    store_shared(to, column.chunk[0]);
    __syncwarp();
#pragma unroll
    for (int round = 0; round < kRounds; ++round) x[round] = load_shared(first + 64 * round);
  }

  // A quad has a column. Polling them all would crowd the weights out of L2's bandwidth, so the warp first
  // `watches` the last one alone.
  __device__ void receive_columns(uint4 (&x)[kRounds], const uint4* x_start, int slab, bool watches) const {
    const int rounds = live_rounds(slab);
    const uint4* from = pinned(chunk_of_round(x_start, slab, 0) + 4 * quad_id());
    if (watches) {
      uint4 last[1];
      receive(last, chunk_of_round(x_start, slab, quad_id()) + 4 * (product_.columns - 1), 0,
              quad_id() < rounds);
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
  __device__ static auto shifted(gemv::GroupScales<kLaneBytes> scales) {
    for (SharedAddress& row : scales.scales) row += quad_lane() * kLaneBytes;
    return scales;
  }

  __device__ Scales find_scales(SharedAddress stage, uint32_t places_offset, int segment) const {
    if constexpr (Scales::kKind == gemv::ScaleKind::groups) {
      struct alignas(16) Places {
        Scales scales;
      };
      return shifted(load_shared<Places>(stage + places_offset).scales);
    } else {
      return Scales(product_.call, {stage + kScalesOffset, {}, segment * product_.segment_k_tiles, 0}, 0);
    }
  }

  const Product& product_;
  const uint4* const set_;
  const int warp_, member_;
};

}  // namespace decodeops::layers
