// Signed nibbles with a scale, and perhaps a zero point, for each group. The operands are the exact integers,
// and the scale goes on the accumulators, except in the widest tiles.
#pragma once

#include "gemv/formats/format.cuh"

namespace decodeops::gemv {

// Options that a mainloop tests at run time take a fifth of its instructions. So the usual layout has code of
// its own.
enum class Int4Layout {
  usual,     // Groups of 128, with scales in x's 16-bit dtype, and no zero points
  in_order,  // The same under an x that is not arranged, which takes more instructions
  in_order_with_zeros,
  whole_tiles,   // Any other whose groups are whole k-tiles
  short_groups,  // Groups of any multiple of 32
};

// Gives a format the scale of the group that a span lies in. It is of ScaleType, or if that is void of any.
template <class Base, class ScaleType>
class GroupScaled : public Base {
  static constexpr bool kIsUsual = !std::is_void_v<ScaleType>;

 public:
  __device__ GroupScaled(const Call& call, const GroupScales<0>& scales, uint32_t first_input)
      : group_(kIsUsual ? first_input / kTileInputs : call.group.divide(first_input)),
        call_(call),
        scales_(scales) {}

  __device__ void end_span() {
    for (int row = 0; row < 2; ++row) {
      if constexpr (kIsUsual) {
        scale_[row] = unpack<ScaleType>(load_shared<uint16_t>(scales_.scales[row] + 2 * group_)).x;
      } else {
        // The dtype decides between loads, since shifting a word into place would take twice the
        // instructions.
        const SharedAddress entry = scales_.scales[row] + (group_ << call_.scales.entry_shift);
        scale_[row] =
            unpack(pinned(load_shared<uint16_t>(entry)), call_.has(kFp16Scales) ? DType::f16 : DType::bf16).x;
        if (call_.has(kFp32Scales)) scale_[row] = load_shared<float>(entry);
      }
    }
  }

  template <class Sums, class Span>
  __device__ void promote(Sums& sums, const Span& span) const {
    add_span(sums, span, scale_[0], scale_[1]);
  }

 protected:
  const int group_;

 private:
  const Call& call_;
  const GroupScales<0>& scales_;
  float scale_[2];
};

// With its sign bit flipped a nibble is q + 8. Alone in either half of T's low byte it reads as a subnormal
// in proportion to that, and one FMA brings it to (q - zero) / kOutputScale.
template <class T, Int4Layout kLayout,
          bool kIsInOrder = kLayout == Int4Layout::in_order || kLayout == Int4Layout::in_order_with_zeros,
          bool kHasUsualScales = kIsInOrder || kLayout == Int4Layout::usual>
class Int4 : public GroupScaled<FormatBase<T, 4, kIsInOrder ? Order::natural : Order::dealt, GroupScales<0>>,
                                std::conditional_t<kHasUsualScales, T, void>> {
  static constexpr int kLargestExponent = kIsHalf<T> ? 15 : 127, kShift = kIsHalf<T> ? 9 : 6;
  static constexpr uint32_t kMinus = 0x80008000;

 public:
  static constexpr bool kHasShortGroups = kLayout == Int4Layout::short_groups;
  static constexpr TileCost kCost =
      kHasShortGroups ? TileCost{130, 2.4f} : TileCost{kIsInOrder ? 90 : 67, 1.8f};
  static constexpr bool kMayHaveZeros = !kHasUsualScales || kLayout == Int4Layout::in_order_with_zeros;
  static constexpr int kSpanRounds = kHasShortGroups ? 1 : 4;
  static constexpr Tiles kTiles =
      kHasShortGroups || kLayout == Int4Layout::in_order_with_zeros ? Tiles::narrow : Tiles::both;
  static constexpr float kOutputScale = 1 << kShift;
  static constexpr Shuffle kShuffle = kIsInOrder ? Shuffle::none : Shuffle::pairs;
  static constexpr int kPieceRounds = kIsInOrder ? 1 : 4;

  __device__ Int4(const Call& call, const GroupScales<0>& scales, int first_input)
      : Int4::GroupScaled(call, scales, first_input) {
    offset_[0] = offset_[1] = pair_of_powers<T>(3 - kShift) | kMinus;
    // This is still the same, but ptxas cannot know. It would set a constant anew for every FMA.
    if (kLayout == Int4Layout::in_order) offset_[0] = offset_[1] |= call.features & kZeros;
    if (!kMayHaveZeros || (!kHasUsualScales && !call.has(kZeros))) return;
    constexpr uint32_t k120 = pair_of_powers<T>(6 - kShift) | (kIsHalf<T> ? 0x03800380 : 0x00700070);
    // zero + 128 reads as a subnormal too, and -(zero + 8) is 120 less that.
    for (int row = 0; row < 2; ++row) {
      const uint32_t zero = (load_shared<int8_t>(scales.zeros[row] + this->group_) + 128) * 0x10001;
      offset_[row] = fma_pairs<T>(zero, pair_of_powers<T>(kLargestExponent) | kMinus, k120);
    }
  }

  __device__ static int3 lane_place() {
    return kIsInOrder ? int3{quad_id(), 0, 0} : Int4::FormatBase::lane_place();
  }

  // In order, a piece is one chunk of each row, the same for all of a quad.
  template <int kHalves = 2>
  __device__ static void load_piece(Piece& piece, SharedAddress lane_start, int lower_offset, int index,
                                    int first_half = 0) {
    if constexpr (kIsInOrder) {
      for (int row = 0; row < 2; ++row) {
        const uint4 words = load_shared(Swizzled<64>::skip_chunks(lane_start, index) + row * lower_offset);
        memcpy(piece.row[row], &words, sizeof(words));
      }
    } else {
      Int4::FormatBase::template load_piece<kHalves>(piece, lane_start, lower_offset, index, first_half);
    }
  }

  // kIsWhole gives q - zero itself, for which the nibble goes under the bits of fp16's 1024.
  template <bool kIsWhole = false>
  __device__ void decode(uint32_t (&pairs)[4], const Piece& piece, int row, int round) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // In order, a lane has one byte of each word, and takes a nibble of it to either half.
      const int low = kIsInOrder ? 0 : i % 2 * 4, high = kIsInOrder ? 4 : low;
      const uint32_t bytes = kIsInOrder ? __byte_perm(piece.row[row][i], 0, quad_lane() * 0x0101)
                                        : piece.row[row][round] >> i / 2 * 8;
      const uint32_t ones = 1 << low | 0x10000 << high;
      const auto powers = [&](int exponent) {
        return (pair_of_powers<T>(exponent - low) & 0xFFFF) |
               (pair_of_powers<T>(exponent - high) & 0xFFFF0000);
      };
      pairs[i] =
          fma_pairs<T>(mask_and_flip(bytes, 15 * ones, 8 * ones | (kIsWhole ? pair_of_powers<T>(10) : 0)),
                       powers(kIsWhole ? 0 : kLargestExponent),
                       kIsWhole ? fma_pairs<T>(offset_[row], pair_of_powers<T>(kShift), powers(10) | kMinus)
                                : offset_[row]);
    }
  }

 private:
  uint32_t offset_[2];
};

// With scales of x's dtype, and each weight rounded to that as dequantize_int4 rounds it. In wide tiles that
// takes half the instructions of scaling the sums, and leaves room for any groups and for x's own order.
template <class T, Int4Layout kLayout>
class RoundedInt4 : public Int4<T, kLayout, true, kLayout == Int4Layout::in_order> {
  using Exact = typename RoundedInt4::Int4;

 public:
  static constexpr bool kIsChained = true;
  static constexpr Tiles kTiles = Tiles::wide;
  static constexpr TileCost kCost = {90, 1.8f};
  static constexpr float kOutputScale = kIsHalf<T> ? 1 : Exact::kOutputScale;

  __device__ RoundedInt4(const Call& call, const GroupScales<0>& scales, int first_input)
      : Exact(call, scales, first_input) {
    for (int row = 0; row < 2; ++row) scale_[row] = load_shared<T>(scales.scales[row] + 2 * this->group_);
  }

  // fp16 lacks the range to leave a factor in.
  __device__ void decode(uint32_t (&pairs)[4], const Piece& piece, int row, int round) const {
    Exact::template decode<kIsHalf<T>>(pairs, piece, row, round);
    for (uint32_t& pair : pairs)
      pair = multiply_pairs<T>(pair, bits_as<uint32_t>(PairOf<T>(scale_[row], scale_[row])));
  }

 private:
  T scale_[2];
};

// For an int8 x, without zero points and in groups of whole k-tiles. In the upper half of a byte, a nibble is
// an int8 of 16 times its value.
struct Int4AsInt8 : GroupScaled<FormatBase<int8_t, 4, Order::runs, GroupScales<0>>, void> {
  using GroupScaled::GroupScaled;
  static constexpr TileCost kCost = {29, 1.4f};
  static constexpr float kOutputScale = 1.0f / 16;
  static constexpr Shuffle kShuffle = Shuffle::evens_first;

  __device__ void decode(uint32_t (&quads)[4], const Piece& piece, int row, int round) const {
    for (int i = 0; i < 4; ++i) quads[i] = piece.row[row][2 * round + i / 2] << (i % 2 ? 0 : 4) & 0xF0F0F0F0;
  }
};

}  // namespace decodeops::gemv
