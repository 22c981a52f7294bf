// The warpgroups that feed the many-rows mainloop. The producer gathers rows with cp.async, so that any page
// size, any strides and any list of keys will do. The widener takes FP8 to fp16 once it has landed.
#pragma once

#include "attention/many_rows/context.cuh"
#include "attention/row_finder.cuh"
#include "core/latent_rows.h"

namespace decodeops::attention {

// The addresses of a query's or a key's two rows: K and V, or the rotary part and the latent. A row at
// address 0 is not read, and becomes zeros.
struct RowPair {
  uint64_t k, v;
};

// Calls visit(turn) for the stages that a tile fills: 0 is its keys, 1 the values of the tile before, and 2
// its own. That is the order in which the consumers release them.
template <class Shape, class Visit>
__device__ void for_each_stage(bool is_first, bool is_last, Visit visit) {
  const int turns = Shape::kIsTransposed ? 1 : 2 + is_last;
#pragma unroll 1
  for (int turn = 0; turn < turns; turn += 1 + (is_first && turn == 0)) visit(turn);
}

// Spreads a warp's quarter of a slab of FP8 over that slab and the next, as convert(pairs of fp16, key).
template <class Shape, class Fp8, class Convert>
__device__ void widen_slab(SharedAddress slab, int warp, Convert convert) {
  constexpr int kLanesPerRow = Shape::kHeadSize == 64 ? 8 : 16, kPassRows = kWarpSize / kLanesPerRow;
  constexpr int kWarpKeys = Shape::kKeys / 4, kPasses = 4;
  const int key = lane_id() / kLanesPerRow, octet = lane_id() % kLanesPerRow;
  slab += warp * kWarpKeys * 128;
  const SharedAddress from = slab + Slab::offset(key, octet / 2) + octet % 2 * 8;
  const SharedAddress to = slab + Slab::offset(key, octet % 8) + octet / 8 * Shape::kSlabBytes;
#pragma unroll
  for (int first = 0; first < kWarpKeys; first += kPasses * kPassRows) {
    uint2 codes[kPasses];
#pragma unroll
    for (int i = 0; i < kPasses; ++i)
      codes[i] = load_shared<uint2>(Slab::skip_rows(from, first + i * kPassRows));
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const auto [low, high] = codes[i];
      const uint4 pairs = {fp8_to_halves<Fp8, 0, 1>(low), fp8_to_halves<Fp8, 2, 3>(low),
                           fp8_to_halves<Fp8, 0, 1>(high), fp8_to_halves<Fp8, 2, 3>(high)};
      store_shared(Slab::skip_rows(to, first + i * kPassRows), convert(pairs, first + i * kPassRows + key));
    }
  }
}

template <class Shape>
struct Widener {
  const MainloopContext<Shape> context;
  const int warp;
  Pipeline<Shape::kMaxStages> landed = {context.shared.tiles, context.layout.stages};

  __device__ void widen_stage(int turn) {
    landed.wait_until_full();
#pragma unroll 1
    for (int slab = 0; slab < Shape::kHeadSize / 64 && (Shape::kWidensKeys || turn > 0); slab += 2) {
      widen_slab<Shape, typename Shape::Cache>(context.stage(landed.stage()) + slab * Shape::kSlabBytes, warp,
                                               [](uint4 pairs, int) { return pairs; });
    }
    fence_async_proxy();
    context.shared.prepared[landed.stage()].arrive();
    landed.advance();
  }
};

template <class Shape>
class Producer {
 public:
  static constexpr int kWarpKeys = Shape::kKeys / 4;

  // Rows are `head_size` long, and FP8 ones that are not `aligned` to 16 bytes are so to 8.
  __device__ Producer(const MainloopContext<Shape>& context, int warp, int head_size, bool aligned,
                      bool reads_once)
      : context_(context), warp_(warp), head_size_(head_size), aligned_(aligned), reads_once_(reads_once) {}

  // Which of a tile's keys a lane finds the rows of.
  __device__ static int lane_key(int warp) {
    return warp * kWarpKeys + (lane_id() % 8 * 4 + lane_id() / 8) % kWarpKeys;
  }

  // Starts a work item. rows_of(i) is query row i, with the same parts as a latent key has, or only `v`.
  template <class RowsOf>
  __device__ void load_queries(RowsOf rows_of) {
    constexpr int kBytes = Shape::kFp8Scores ? 1 : 2;
    queries_.produce([&](int stage, Barrier& full) {
      const int lane = pinned(threadIdx.x) % kWarpSize, chunk = lane % 8,
                rows = Shape::kIsTransposed ? Shape::kMaxRows : context_.layout.rows;
#pragma unroll 1
      for (int row = 4 * warp_ + lane / 8; row < rows; row += kWarpRows) {
        const RowPair from = rows_of(row);
        const SharedAddress to = context_.queries(stage) + Slab::offset(row, chunk);
#pragma unroll
        for (int slab = 0; slab < Shape::kScoreSlabs; ++slab) {
          const bool is_rope = Shape::kIsLatent && slab == Shape::kScoreSlabs - 1;
          const int byte = 16 * chunk + (is_rope ? 0 : 128 * slab);
          copy_async<16>(to + slab * rows * 128,
                         reinterpret_cast<const char*>(is_rope ? from.k : from.v) + byte,
                         from.v && byte < (is_rope ? kRopeSize : head_size_) * kBytes);
        }
      }
      arrive_after_copies(full);
    });
  }

  __device__ void load_tile(RowPair rows, bool is_first, bool is_last) {
    for_each_stage<Shape>(is_first, is_last, [&](int turn) {
      tiles_.produce([&](int stage, Barrier& full) {
        const SharedAddress to = hidden(first_target_ + stage * Shape::kStageBytes);
        if constexpr (Shape::kIsTransposed) {
          constexpr int kSpan = Shape::kLandsBySpans ? 64 * Shape::kSpanSlabs : 0;  // Columns
#pragma unroll
          for (int span = 0; span < 2 * Shape::kLandsBySpans; ++span) {
            copy_rows<kSpan>(to, false, rows.v, head_size_, span * kSpan);
            arrive_after_copies(context_.shared.span_landed[stage][span]);
          }
          copy_rows<Shape::kHeadSize - 2 * kSpan>(to, false, rows.v, head_size_, 2 * kSpan);
          copy_rows<Shape::kKeySize>(to + Shape::kValueBytes, false, rows.k,
                                     Shape::kIsLatent ? kRopeSize : head_size_);
        } else {
          const uint64_t row = turn == 2 ? rows.v : turn == 1 ? earlier_values_ : rows.k;
          copy_rows<Shape::kHeadSize>(to, Shape::kHasWidener, row, head_size_);
        }
        arrive_after_copies(full);
      });
      // Other GPUs cannot spare the registers for a warpgroup that only widens.
      if constexpr (Shape::kHasWidener) {
        if (!has_wgmma()) widener_.widen_stage(turn);
      }
    });
    earlier_values_ = rows.v;
  }

  // load_tile() for keys of which any may be absent. Packed rows become bf16 in place, each group of codes in
  // its two slabs, and meanwhile() runs while they are on their way.
  template <class Meanwhile>
  __device__ void load_listed(uint64_t row_of_lane, bool is_packed, Meanwhile meanwhile) {
    const int rope_at = is_packed ? PackedLatent::kRopeAt : 2 * PackedLatent::kSize;
    const RowPair rows = {row_of_lane ? row_of_lane + rope_at : 0, row_of_lane};
    tiles_.wait_until_empty();
    const int stage = tiles_.stage();
    if (lane_id() % 8 < 4) {  // By a copy, so that it lands with the rows
      copy_async<4>(shared_address(&context_.shared.is_present[stage][lane_key(warp_)]), &kNanRow,
                    rows.v != 0);
    }
    if (!is_packed) return load_tile(rows, false, false);

    const SharedAddress to = hidden(first_target_ + stage * Shape::kStageBytes);
    constexpr int kGroups = PackedLatent::kSize / kCodeGroup;
    copy_rows<kCodeGroup / 2 * kGroups>(to, true, rows.v, kCodeGroup / 2 * kGroups);
    copy_rows<kRopeSize>(to + Shape::kValueBytes, false, rows.k, kRopeSize);
    commit_copies();
    const char* const own_scales = reinterpret_cast<const char*>(rows.v) + PackedLatent::kScalesAt;
    const float2 scales = rows.v ? at<float2>(own_scales + threadIdx.x % 8 / 4 * 8) : float2{0, 0};
    meanwhile();
    wait_for_copies<0>();
    __syncwarp();
#pragma unroll 1
    for (int group = 0; group < kGroups; ++group) {
      const SharedAddress slab = context_.stage(stage) + 2 * group * Shape::kSlabBytes;
      widen_slab<Shape, e4m3>(slab, warp_, [&](uint4 pairs, int key) {
        const float scale = from_lane(group % 2 ? scales.y : scales.x, key % 4 * 8 + key / 4 + group / 2 * 4);
        Octet values = unpack_octet(pairs, DType::f16);
        for (float& value : values.value) value *= scale;
        return pack_octet(values, DType::bf16);
      });
      if (group == 0) continue;  // A span is three slabs
      fence_async_proxy();
      (group < kGroups - 1 ? context_.shared.span_landed[stage][group - 1] : tiles_.full()).arrive();
    }
    tiles_.advance();
  }

  // A thread may not end with copies in flight.
  __device__ void finish() const { commit_copies(), wait_for_copies<0>(); }

 private:
  // Hides from ptxas what the lanes' targets have in common: see stream_async().
  __device__ static uint32_t hidden(uint32_t value) { return from_lane(value, lane_id()); }

  // Rows that may be widened leave a slab free after each of theirs.
  template <int kColumns>
  __device__ void copy_rows(SharedAddress to, bool leaves_room, uint64_t row_of_lane, int columns,
                            int first_column = 0) const {
    const int first_byte = pinned(threadIdx.x) % 8 * 16;
    const int live_bytes = columns * Shape::kCacheBytes - first_byte;
    const auto copy_pass = [&](int row, auto copy) {
      const uint64_t from = __shfl_sync(kAllLanes, row_of_lane, row / 4, 8);
#pragma unroll
      for (int byte = first_column * Shape::kCacheBytes;
           byte < (first_column + kColumns) * Shape::kCacheBytes; byte += 128) {
        copy(Slab::skip_rows(to, row) + byte / 128 * (Shape::kSlabBytes << leaves_room),
             reinterpret_cast<const char*>(from) + first_byte + byte, from ? live_bytes - byte : 0);
      }
    };
    if (aligned_ || Shape::kIsLatent || Shape::kCacheBytes > 1) {
#pragma unroll
      for (int row = 0; row < kWarpKeys; row += 4)
        copy_pass(row, [&](SharedAddress to, const char* from, int bytes) {
          copy_async_under(eviction_policy(reads_once_), to, from, bytes > 0);
        });
    } else {
#pragma unroll 1
      for (int row = 0; row < kWarpKeys; row += 4) {
        copy_pass(row, [](SharedAddress to, const char* from, int bytes) {
          copy_async<8>(to, from, bytes > 0), copy_async<8>(to + 8, from + 8, bytes > 8);
        });
      }
    }
  }

  const MainloopContext<Shape> context_;
  const int warp_, head_size_;
  const bool aligned_, reads_once_;
  Pipeline<Shape::kMaxStages> tiles_ = {context_.shared.tiles, context_.layout.stages};
  Pipeline<2> queries_ = {context_.shared.queries, context_.layout.query_stages};
  Widener<Shape> widener_ = {context_, warp_};
  const SharedAddress first_target_ =
      context_.stage(0) + Slab::offset(warp_ * kWarpKeys + lane_id() / 8, lane_id() % 8);
  uint64_t earlier_values_ = 0;
};

}  // namespace decodeops::attention
