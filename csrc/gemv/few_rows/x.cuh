// Brings all of x to shared memory, as a format's B operand.
#pragma once

#include "gemv/few_rows/plan.cuh"

namespace decodeops::gemv {

__device__ inline void sync_streaming_warps(const FewRowsCall& call) {
  sync_group(1, call.streaming_warps * kWarpSize);
}

// A warp takes 32 chunks of one column at a time, and a lane changes only the chunks that it has copied.
template <class Format>
class ResidentX {
  using Operand = typename Format::Operand;
  static constexpr DType kDType = kIsHalf<Operand> ? DType::f16 : DType::bf16;
  static constexpr bool kIsArranged = Format::kOrder != Order::natural;
  static constexpr bool kTakesFp4 = std::is_same_v<Format, Fp4<half>>;

 public:
  // `warp` counts within the group.
  __device__ ResidentX(const FewRowsCall& call, const WorkItem& item, GroupShared& shared, int warp)
      : call_(call), shared_(shared), first_(shared_address(&shared + 1)), warp_(warp) {
    const int sharer = call.x_columns.divide(warp);
    column_ = warp - sharer * call.columns;
    first_byte_ = sharer < call.x_sharers ? 16 * (sharer * kWarpSize + lane_id()) : INT32_MAX;
    row_ = &element_at(call.x_in_bytes, item.x_matrix, item.first_column + column_);
    if (is_fp4())
      fp4_scales_ = &element_at(call.prologue.fp4_scales, item.x_matrix, item.first_column + column_, 0);
  }

  // In its own order: a copy that scatters is cut into many small requests, and all blocks want these lines.
  __device__ void request() const {
    if (is_fp4()) return copy_fp4_row();
    widens() ? copy_row<8>(column_, row_) : copy_row<16>(column_, row_);
    if (call_.has(kNorm) && column_ == 0)
      copy_row<16>(call_.columns, static_cast<const char*>(call_.prologue.norm_weight.data));
  }

  // Calls visit(k_tile, column) for this lane's share of x's scales.
  template <class Visit>
  __device__ void for_each_scale(int k_tiles, Visit visit) const {
#pragma unroll 1
    for (int k_tile = first_byte_ / 16u; k_tile < k_tiles; k_tile += step() / 16u) visit(k_tile, column_);
  }

  // After the copies have landed. All streaming warps call it.
  __device__ void arrange() const {
    if (sizeof(Operand) == 2 && call_.has(kNorm)) {
      // It rounds as the rmsnorm op does.
      const float scale = inverse_rms();
      change([&](int byte, uint4 chunk) {
        Octet x = unpack_octet(chunk, kDType);
        const Octet weight = unpack_octet(load_shared(column(call_.columns) + byte), kDType);
#pragma unroll
        for (int i = 0; i < 8; ++i) x[i] = x[i] * weight[i] * scale;
        return pack_octet(x, kDType);
      });
    } else if (widens()) {
      change([&](int, uint4 chunk) { return widen_octet<half>({chunk.x, chunk.y}, call_.x.dtype); });
    } else if (is_fp4()) {
      change([](int byte, uint4 chunk) { return widen_fp4_octet(chunk.x, chunk.y >> byte / 32 % 4 * 8); });
    } else if (kIsArranged) {
      change([](int, uint4 chunk) { return chunk; });
    }
  }

  // Spare columns repeat the last one, which shared memory broadcasts for free.
  __device__ SharedAddress lane_start() const {
    return column(min(kIsArranged ? quad_id() : lane_id() % 8, call_.columns - 1)) +
           16 * (kIsArranged ? quad_lane() : lane_id() / 8);
  }

  // The B operands of a round's two MMAs.
  __device__ static uint4 load_round(SharedAddress lane_start, int round) {
    if constexpr (kIsArranged) return load_shared(lane_start + 64 * round);
    uint32_t words[4];
    load_matrices(words, lane_start + 64 * round);
    return {words[0], words[1], words[2], words[3]};
  }

 private:
  __device__ bool widens() const { return kIsHalf<Operand> && kIsArranged && call_.has(kByteX); }
  __device__ bool is_fp4() const { return kTakesFp4 && call_.has(kFp4X); }
  __device__ int step() const { return 16 * kWarpSize * call_.x_sharers; }
  __device__ SharedAddress column(int index) const { return first_ + index * call_.x_pitch; }

  template <int kChunkBytes>
  __device__ void copy_row(int index, const char* row) const {
#pragma unroll 1
    for (uint32_t byte = first_byte_; byte < uint32_t(call_.x_bytes); byte += step())
      copy_async<kChunkBytes>(column(index) + byte, row + byte / (16 / kChunkBytes),
                              byte < uint32_t(call_.x_live_bytes));
  }

  // A chunk gets its codes, and the word that holds their scale.
  __device__ void copy_fp4_row() const {
    copy_row<4>(column_, row_);
#pragma unroll 1
    for (uint32_t byte = first_byte_; byte < uint32_t(call_.x_bytes); byte += step())
      copy_async<4>(column(column_) + byte + 4, fp4_scales_ + byte / 128 * 4,
                    byte < uint32_t(call_.x_live_bytes));
  }

  // Also moves each chunk to where its lane reads it in its round.
  template <class Change>
  __device__ void change(Change changed) const {
    const int own = lane_id() % (4 * Format::kRounds);
    const int move = 16 * (slot_of(own, Format::kOrder, Format::kRounds) - own);
#pragma unroll 1
    for (int byte = first_byte_; byte - 16 * lane_id() < call_.x_bytes; byte += step()) {
      const uint4 chunk = byte < call_.x_bytes
                              ? shuffled(changed(byte, load_shared(column(column_) + byte)), Format::kShuffle)
                              : uint4{};
      if constexpr (Format::kOrder == Order::runs) __syncwarp();
      if (byte < call_.x_bytes) store_shared(column(column_) + byte + move, chunk);
    }
  }

  // Of this warp's column. Its barrier also publishes the norm's weight.
  __device__ float inverse_rms() const {
    float squares[2] = {};
#pragma unroll 1
    for (int byte = first_byte_; byte < call_.x_bytes; byte += step()) {
      const Octet x = unpack_octet(load_shared(column(column_) + byte), kDType);
#pragma unroll
      for (int i = 0; i < 8; ++i) squares[i % 2] = fmaf(x[i], x[i], squares[i % 2]);
    }
    const float mine = sum_lanes(squares[0] + squares[1]);
    if (lane_id() == 0) shared_.squares[warp_] = mine;
    sync_streaming_warps(call_);
    const float part = lane_id() < call_.x_sharers ? shared_.squares[lane_id() * call_.columns + column_] : 0;
    return rsqrtf(__fdividef(sum_lanes(part), call_.k) + call_.prologue.norm_eps);
  }

  const FewRowsCall& call_;
  GroupShared& shared_;
  const SharedAddress first_;
  const int warp_;
  int column_, first_byte_;
  const char* row_;
  const uint8_t* fp4_scales_ = nullptr;
};

}  // namespace decodeops::gemv
