// What a weight format gives the few-rows kernels, which read weights in units.
//
// Weights are the A operand, and a lane uses its words of a unit in rounds. In a round it decodes an octet of
// neighbouring inputs from both of its rows, which feeds two MMAs. A sum does not care about order, so each
// format takes inputs in the order that is cheapest to decode, and x is arranged to follow:
//
//   kInputs        inputs in a unit
//   kSpanRounds    rounds that are summed before `Span::scale` is applied
//   slot_of(i)     4 * round + quad lane that takes the unit's i-th octet
//   kInterleaved   an octet is decoded in the pairs 04 15 26 37, rather than 01 23 45 67
//   kOutputScale   undoes a constant factor that decoding leaves in
//
// ScaleRows points a lane at its rows of a ScaleWindow, and Scales holds what it reads there for one unit.
#pragma once

#include "device/memory.cuh"
#include "gemv/scales.cuh"
#include "gemv/units.cuh"

namespace decodeops::gemv {

// For the formats that have nothing in a ScaleWindow.
struct NoScaleRows {
  NoScaleRows() = default;
  __device__ NoScaleRows(const SideArrays&, const ScaleWindow&, int) {}
  __device__ void next_tile(const SideArrays&) {}
};

struct NoScales {
  __device__ NoScales(const SideArrays&, const NoScaleRows&, int) {}
};

// The formats with an 8-bit operand derive from these.
struct BlockScaled {};               // ByteOperands' scales go on each unit's sums
struct KeepsByteX : BlockScaled {};  // And x stays in 8 bits

template <class Format>
constexpr bool kIsBlockScaled = std::is_base_of_v<BlockScaled, Format>;
template <class Format>
constexpr bool kKeepsByteX = std::is_base_of_v<KeepsByteX, Format>;

// The A operands of a round's two MMAs.
template <class Span, class Words>
__device__ inline void decode_round(uint32_t (&first)[4], uint32_t (&second)[4], const Span& span,
                                    const Words& words, int round) {
  uint32_t upper[4], lower[4];
  span.decode(upper, words, 0, round);
  span.decode(lower, words, 1, round);
  set_operands(first, second, upper, lower);
}

}  // namespace decodeops::gemv
