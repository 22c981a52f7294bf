// What an 8-bit operand's bytes stand for.
#pragma once

#include <cstdint>

namespace decodeops::gemv {

enum class ByteType : uint8_t { e4m3, e5m2, int8 };

constexpr int kScaleBlock = 128;  // The inputs, and the weight rows, that share a block scale

}  // namespace decodeops::gemv
