// Parameters and launcher of rope_paged_decode, which is never called without tokens.
#pragma once

#include "attention/kernels.h"
#include "rope/kernels.h"

namespace decodeops::layers {

constexpr int kMaxRopeDecodeHeadSize = 128;

// Each request has one token. Attention's lengths and window leave out that token's own key.
void rope_paged_decode(const attention::DecodeParams& attention, const rope::RopeAppendParams& rope,
                       const Gpu& gpu);

}  // namespace decodeops::layers
