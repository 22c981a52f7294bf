// A row's settings. They live in shared memory, since a full block has few registers to spare.
#pragma once

#include "device/memory.cuh"
#include "sampling/kernels.h"

namespace decodeops::sampling {

struct Settings {
  uint2 seed, offset;
  int top_k;           // 0 if it keeps every token, and 1 for a greedy row
  float temperature;   // From 1e-30 to 1e30
  float top_p, min_p;  // From 0 to 1
};

// One thread asks for them, and stores them once other loads are on their way.
class PendingSettings {
 public:
  __device__ explicit PendingSettings(const FilterParams& params) : params_(params) {
    if (threadIdx.x != 0) return;
    seed_ = fetch(params.seeds), offset_ = fetch(params.offsets), top_k_ = fetch(params.top_k);
    temperature_ = {params.temperature, blockIdx.x};
    top_p_ = {params.top_p, blockIdx.x};
    min_p_ = {params.min_p, blockIdx.x};
  }

  __device__ const Settings& share(Settings& shared) const {
    if (threadIdx.x == 0) {
      const int64_t top_k = bits_as<int64_t>(widen(top_k_, params_.top_k));
      const float temperature = temperature_.get(params_.temperature, 1);
      const float top_p = top_p_.get(params_.top_p, 1);
      shared.seed = widen(seed_, params_.seeds);
      shared.offset = widen(offset_, params_.offsets);
      shared.top_k = !(temperature > 0)                     ? 1
                     : top_k > 0 && top_k < params_.columns ? static_cast<int>(top_k)
                                                            : 0;
      shared.temperature = fminf(fmaxf(temperature, 1e-30f), 1e30f);
      // A NaN turns its filter off. nvcc makes either clamp to [0, 1] a saturation, which takes NaN to 0.
      shared.top_p = top_p < 1 ? __saturatef(top_p) : 1;
      shared.min_p = __saturatef(min_p_.get(params_.min_p, 0));
    }
    __syncthreads();
    return shared;
  }

 private:
  __device__ static PendingIndex fetch(const Integers& source) {
    return fetch_index(source.values, blockIdx.x * source.stride);
  }

  __device__ static uint2 widen(PendingIndex words, const Integers& source) {
    return {static_cast<uint32_t>(words.low),
            static_cast<uint32_t>(source.values.is_64_bit ? words.high : words.low >> 31)};
  }

  const FilterParams& params_;
  PendingIndex seed_, offset_, top_k_;
  PendingFloat temperature_, top_p_, min_p_;
};

}  // namespace decodeops::sampling
