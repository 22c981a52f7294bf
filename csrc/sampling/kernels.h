// Parameters and launchers of the sampling family. Launchers are never called with an empty output.
#pragma once

#include "core/gpu.h"
#include "core/token_table.h"

namespace decodeops::sampling {

struct ArgmaxParams {
  Rows<1> logits;          // [rows, columns]; any alignment
  int32_t* out = nullptr;  // [rows]
  int rows = 0;
  int columns = 0;
};

void argmax(const ArgmaxParams& params, const Gpu& gpu);

constexpr int kMaxVocabulary = 1 << 24;

// An integer for each row. A stride of 0 repeats one value.
struct Integers {
  Indices values;
  int64_t stride = 0;
};

struct FilterParams {
  Rows<1> values;  // [rows, columns]; any alignment
  Integers top_k;
  Floats top_p, min_p;
  int rows = 0;
  int columns = 0;
  Integers seeds = {}, offsets = {};  // These and the temperature are only for `sample`
  Floats temperature = {};
};

struct SampleParams : FilterParams {
  bool are_probs = false;
  int32_t* out = nullptr;  // [rows]
};

void sample(const SampleParams& params, const Gpu& gpu);

struct RenormParams : FilterParams {
  Rows<1> out;  // Contiguous, and shaped as the values
};

void renorm_probs(const RenormParams& params, const Gpu& gpu);

// Stands for a key whose length or page is bad. No cache has this slot, so attention to it gives NaN.
constexpr int32_t kBadSlot = INT32_MAX;

struct TopkParams {
  Rows<1> logits;  // [tokens, columns]; any alignment
  TokenTable table;
  int32_t* out = nullptr;  // [tokens, k]
  int k = 0;
};

void topk_indices(const TopkParams& params, const Gpu& gpu);

struct BitmaskParams {
  Rows<1> logits;  // Any alignment
  Strided<const uint32_t, 2> bitmask;
  Indices indices;  // [masked_rows], or absent for all rows
  int masked_rows = 0;
  int rows = 0;     // That both tensors have
  int columns = 0;  // That both tensors cover
};

void apply_token_bitmask(const BitmaskParams& params, const Gpu& gpu);

}  // namespace decodeops::sampling
