// The warpgroups that feed the many-rows mainloop. The producer gathers rows with cp.async, so that any page
// size, any strides and any list of keys will do. The widener takes FP8 to fp16 once it has landed.
#pragma once

#include "attention/many_rows/context.cuh"

namespace decodeops::attention {

// The addresses of a query's or a key's two rows: K and V, or the rotary part and the latent. A row at
// address 0 is not read, and becomes zeros.
struct RowPair {
  uint64_t k, v;
};

// A warp widens its quarter of a tile's keys, from FP8 slabs `from_pitch` apart to twice as many of fp16.
// Each may lie where the first of its two will.
template <class Shape, int kColumns, class Fp8>
__device__ void widen_slabs(SharedAddress from, int from_pitch, SharedAddress to, int warp) {
  constexpr int kLanesPerRow = kColumns == 64 ? 8 : 16, kPassRows = kWarpSize / kLanesPerRow;
  constexpr int kWarpKeys = Shape::kKeys / 4, kBatchRows = 4 * kPassRows;
  const int row = warp * kWarpKeys + lane_id() / kLanesPerRow, octet = lane_id() % kLanesPerRow;
  from += Slab::offset(row, octet / 2) + octet % 2 * 8;
  to += Slab::offset(row, octet % 8) + octet / 8 * Shape::kSlabBytes;
#pragma unroll 1
  for (int slab = 0; slab < ceil_div(kColumns, 128);
       ++slab, from += from_pitch, to += 2 * Shape::kSlabBytes) {
#pragma unroll
    for (int first = 0; first < kWarpKeys; first += kBatchRows) {
      uint2 codes[kBatchRows / kPassRows];
#pragma unroll
      for (int i = 0; i < kBatchRows; i += kPassRows)
        codes[i / kPassRows] = load_shared<uint2>(Slab::skip_rows(from, first + i));
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kBatchRows; i += kPassRows) {
        const auto [low, high] = codes[i / kPassRows];
        store_shared<uint4>(Slab::skip_rows(to, first + i),
                            {fp8_to_halves<Fp8, 0, 1>(low), fp8_to_halves<Fp8, 2, 3>(low),
                             fp8_to_halves<Fp8, 0, 1>(high), fp8_to_halves<Fp8, 2, 3>(high)});
      }
    }
  }
}

// Calls visit(turn) for the stages that a tile fills: 0 is its keys, 1 the values of the tile before, and 2
// its own. That is the order in which the consumers release them.
template <class Shape, class Visit>
__device__ void for_each_stage(bool is_first, bool is_last, Visit visit) {
  const int turns = Shape::kIsLatent ? 1 : 2 + is_last;
#pragma unroll 1
  for (int turn = 0; turn < turns; turn += 1 + (is_first && turn == 0)) visit(turn);
}

template <class Shape>
class Widener {
 public:
  __device__ Widener(const MainloopContext<Shape>& context, int warp)
      : context_(context),
        landed_(context.shared.tiles, context.layout.stages),
        values_(context.shared.values, 1),
        warp_(warp) {}

  __device__ void widen_stage(int turn) {
    landed_.wait_until_full();
    const SharedAddress stage = context_.stage(landed_.stage());
    if constexpr (Shape::kWidensAside) {
      values_.produce([&](int, Barrier& full) {
        widen_slabs<Shape, Shape::kHeadSize, e4m3>(stage, Shape::kSlabBytes, context_.values_aside(), warp_);
        fence_async_proxy();
        full.arrive();
      });
      release_by_lanes(landed_, context_.shared.tiles);
    } else {
      if (!Shape::kFp8Scores && context_.cache_dtype == DType::e5m2) {
        widen<e5m2>(stage);
      } else if (!Shape::kFp8Scores || turn > 0) {
        widen<e4m3>(stage);
      }
      fence_async_proxy();
      context_.shared.widened[landed_.stage()].arrive();
      landed_.advance();
    }
  }

 private:
  template <class Fp8>
  __device__ void widen(SharedAddress stage) const {
    const SharedAddress ropes = stage + Shape::kValueBytes;
    widen_slabs<Shape, Shape::kHeadSize, Fp8>(stage, 2 * Shape::kSlabBytes, stage, warp_);
    if constexpr (Shape::kIsLatent) widen_slabs<Shape, kRopeSize, Fp8>(ropes, 0, ropes, warp_);
  }

  const MainloopContext<Shape> context_;
  Pipeline<Shape::kMaxStages> landed_;
  Pipeline<1> values_;
  const int warp_;
};

template <class Shape>
class Producer {
 public:
  static constexpr int kWarpKeys = Shape::kKeys / 4;

  // Rows are `head_size` long, and FP8 ones that are not `aligned` to 16 bytes are so to 8.
  __device__ Producer(const MainloopContext<Shape>& context, int warp, int head_size, bool aligned,
                      bool reads_once)
      : context_(context),
        tiles_(context.shared.tiles, context.layout.stages),
        queries_(context.shared.queries, context.layout.query_stages),
        widener_(context, warp),
        warp_(warp),
        head_size_(Shape::kIsLatent ? Shape::kHeadSize : head_size),
        is_aligned_(aligned || Shape::kIsLatent || Shape::kCacheBytes > 1),
        reads_once_(reads_once),
        first_target_(context.stage(0) + Slab::offset(warp * kWarpKeys + lane_id() / 8, lane_id() % 8)) {}

  // Which of a tile's keys a lane finds the rows of.
  __device__ static int lane_key(int warp) {
    return warp * kWarpKeys + (lane_id() % 8 * 4 + lane_id() / 8) % kWarpKeys;
  }

  // Starts a work item. rows_of(i) is query row i, with the same parts as a latent key has, or only `v`.
  template <class RowsOf>
  __device__ void load_queries(RowsOf rows_of) {
    constexpr int kBytes = Shape::kFp8Scores ? 1 : 2;
    fill(queries_, [&](int stage) {
      const int lane = pinned(threadIdx.x) % kWarpSize, chunk = lane % 8, rows = context_.layout.rows;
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
    });
  }

  __device__ void load_tile(RowPair rows, bool is_first, bool is_last) {
    for_each_stage<Shape>(is_first, is_last, [&](int turn) {
      fill(tiles_, [&](int stage) {
        const SharedAddress to = hidden(first_target_ + stage * Shape::kStageBytes);
        const bool will_widen = Shape::kWidensInPlace && (!Shape::kFp8Scores || turn > 0);
        const uint64_t row = Shape::kIsLatent || turn == 2 ? rows.v : turn == 1 ? earlier_values_ : rows.k;
        copy_rows<Shape::kHeadSize>(to, will_widen, row, head_size_);
        if constexpr (Shape::kIsLatent)
          copy_rows<kRopeSize>(to + Shape::kStageBytes - Shape::kSlabBytes, false, rows.k, kRopeSize);
      });
      // Other GPUs cannot spare the registers for a warpgroup that only widens.
      if (Shape::kWidens && !has_wgmma()) widener_.widen_stage(turn);
    });
    earlier_values_ = rows.v;
  }

  // A thread may not end with copies in flight.
  __device__ void finish() const { commit_copies(), wait_for_copies<0>(); }

 private:
  // Hides from ptxas what the lanes' targets have in common: see stream_async().
  __device__ static uint32_t hidden(uint32_t value) { return from_lane(value, lane_id()); }

  template <class Ring, class Copy>
  __device__ static void fill(Ring& ring, Copy copy) {
    ring.produce([&](int stage, Barrier& full) { copy(stage), arrive_after_copies(full); });
  }

  // Rows that will be widened leave a slab free after each of theirs.
  template <int kColumns>
  __device__ void copy_rows(SharedAddress to, bool leaves_room, uint64_t row_of_lane, int columns) const {
    const int step = Shape::kSlabBytes << leaves_room,
              pitch = Shape::kFp8Scores && !Shape::kIsLatent ? hidden(to + step) - to : step;
    const int first_byte = pinned(threadIdx.x) % 8 * 16;
    const int live_bytes = columns * Shape::kCacheBytes - first_byte;
    const auto copy_pass = [&](int row, auto copy) {
      const uint64_t from = __shfl_sync(kAllLanes, row_of_lane, row / 4, 8);
#pragma unroll
      for (int byte = 0; byte < kColumns * Shape::kCacheBytes; byte += 128) {
        copy(Slab::skip_rows(to, row) + byte / 128 * pitch,
             reinterpret_cast<const char*>(from) + first_byte + byte, from ? live_bytes - byte : 0);
      }
    };
    if (is_aligned_) {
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
  Pipeline<Shape::kMaxStages> tiles_;
  Pipeline<2> queries_;
  Widener<Shape> widener_;
  const int warp_, head_size_;
  const bool is_aligned_, reads_once_;
  const SharedAddress first_target_;
  uint64_t earlier_values_ = 0;
};

}  // namespace decodeops::attention
