// Parameters and launcher of the lightning family. The launcher is never called with an empty output.
#pragma once

#include "core/gpu.h"
#include "core/views.h"

namespace decodeops::lightning {

struct DecodeParams {
  Rows<2> q, k;                        // [batch, heads, key_size]; rows 16-byte aligned
  Rows<2> v;                           // [batch, heads, value_size]; likewise
  Rows<2> out;                         // As v, with any alignment
  Strided<const float, 3> past_state;  // [slot_count, heads, key_size] of 16-byte aligned rows
  Strided<float, 3> state;             // Likewise, and may be the same memory
  Floats slopes;                       // [heads]
  Indices slots;                       // [batch]; without it, request b has slot b
  int batch = 0;
  int heads = 0;
  int key_size = 0;  // This and value_size are multiples of 8, up to 512
  int value_size = 0;
  int slot_count = 0;
};

void lightning_attention_decode(const DecodeParams& params, const Gpu& gpu);

}  // namespace decodeops::lightning
