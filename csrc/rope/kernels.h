// Parameters and launchers of the rope family. Launchers are never called without tokens.
#pragma once

#include "core/cache_write.h"
#include "core/gpu.h"
#include "core/views.h"

namespace decodeops::rope {

// A rotary width that is a multiple of this is turned by whole vectors.
constexpr int kVectorWidth = 16;

struct Rotation {
  Rows<1> cos_sin;    // [max_positions, width]; rows 16-byte aligned if it is turned by vectors
  Indices positions;  // [tokens]
  int max_positions = 0;
  int width = 0;  // Even, and at most the head size
  bool interleaved = false;
};

struct Heads {
  Rows<2> rows;  // [tokens, count, head_size]; 16-byte aligned
  int count = 0;
};

struct RopeParams {
  Heads q, k;  // Turned in place; k may have no heads
  Rotation rotation;
  int64_t tokens = 0;
};

struct RopeAppendParams {
  Heads q;  // Turned in place
  Rotation rotation;
  CacheWrite write;
  Floats q_norm, k_norm;  // [head_size], with unit stride and 16-byte aligned; each is optional
  float eps = 0;
};

void rope(const RopeParams& params, const Gpu& gpu);
void rope_by_elements(const RopeParams& params, const Gpu& gpu);  // What `rope` does for other widths
void rope_append_kv(const RopeAppendParams& params, const Gpu& gpu);

}  // namespace decodeops::rope
