// The engines' FP8 rows for sparse latent attention. Each group of e4m3 codes has an fp32 scale.
#pragma once

namespace decodeops {

constexpr int kCodeGroup = 128;

// A latent's codes, their scales, and its rotary part in bf16.
struct PackedLatent {
  static constexpr int kSize = 512, kRopeSize = 64;
  static constexpr int kScalesAt = kSize, kRopeAt = kScalesAt + kSize / kCodeGroup * 4;
  static constexpr int kBytes = kRopeAt + 2 * kRopeSize;
};

// An indexer's key is one group. A page holds the codes of all its keys, and then their scales.
constexpr int kIndexerKeyBytes = kCodeGroup + 4;

}  // namespace decodeops
