// A 64-row matrix product by four neighbouring warps: wgmma on Hopper, and the same result from mma.sync
// everywhere else.
#pragma once

#include "device/convert.cuh"
#include "device/tile.cuh"

namespace decodeops {

// The B operand lies in shared memory as slabs, one after the other. A slab is a swizzled tile with 128 bytes
// to a row, on a 1024-byte boundary. A step is one MMA's share of k, 32 bytes.
using Slab = Swizzled<128>;
constexpr int kStepsPerSlab = 4;

// See "Matrix Descriptor Format" in the PTX manual: the 128-byte swizzle, the distance between two groups of
// 8 rows, and that between two slabs, which matters only if B is transposed.
__device__ inline uint64_t slab_descriptor(SharedAddress first, int slab_bytes = 16) {
  return uint64_t{1} << 62 | uint64_t{1024 / 16} << 32 | slab_bytes / 16 << 16 | (first & 0x3FFFF) / 16;
}

// Starts d = a * b, for kSteps steps from b's step `first_step` on. b has a row for each column of d. Each
// warp gives 16 rows of a, and gets those rows of d in n8 tiles, both laid out as for mma.sync. With kAdds it
// is d += a * b, which may follow another product into d without a wait. Only wgmma takes e4m3.
// A single n8 tile always goes by mma.sync, which issues faster, and on Hopper rounds as wgmma does.
template <class T, bool kAdds = false, class Accumulator, int kN8, int kSteps>
__device__ inline void issue_product(Accumulator (&d)[kN8][4], uint32_t (&a)[kSteps][4], SharedAddress b,
                                     int first_step) {
  constexpr int kSlabBytes = kN8 * 8 * 128;
  if constexpr (kN8 == 1) {
    if constexpr (!kAdds) memset(d, 0, sizeof(d));
    const SharedAddress lane_start = b + Slab::offset(lane_id() % 8, lane_id() / 8);
#pragma unroll
    for (int i = 0; i < kSteps; i += 2) {
      const int step = first_step + i;
      uint32_t columns[4];
      load_matrices(columns, Slab::skip_chunks(lane_start, step % kStepsPerSlab * 2) +
                                 step / kStepsPerSlab * kSlabBytes);
      mma<T>(d[0], a[i], columns[0], columns[1]);
      mma<T>(d[0], a[i + 1], columns[2], columns[3]);
    }
  } else if (has_wgmma()) {
    const uint64_t origin = slab_descriptor(b);
    const auto descriptor = [&](int step) {
      return origin + (step / kStepsPerSlab * kSlabBytes + step % kStepsPerSlab * 32) / 16;
    };
    fence_registers(a);
    if constexpr (kAdds) fence_registers(d);
    wgmma_fence();
    wgmma<T, kAdds>(d, a[0], descriptor(first_step));
#pragma unroll
    for (int i = 1; i < kSteps; ++i) wgmma<T, true>(d, a[i], descriptor(first_step + i));
    wgmma_commit();
  } else if constexpr (!std::is_same_v<T, e4m3>) {
    if constexpr (!kAdds) {
#pragma unroll
      for (int i = 0; i < 4 * kN8; ++i) d[i / 4][i % 4] = 0;
    }
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      const SharedAddress slab = b + Slab::operand_offset() + (first_step + i) / kStepsPerSlab * kSlabBytes;
#pragma unroll
      for (int j = 0; j < kN8; j += 2) {
        uint32_t columns[4];
        load_matrices(columns, Slab::skip_chunks(slab, (first_step + i) % kStepsPerSlab * 2) + j * 8 * 128);
        mma<T>(d[j], a[i], columns[0], columns[2]);
        mma<T>(d[j + 1], a[i], columns[1], columns[3]);
      }
    }
  }
}

// Starts d = a * b over kSteps steps, for an a that lies in slabs too, `a_slab_bytes` apart.
template <class T, int kSteps, bool kAdds = false, class Accumulator, int kN8>
__device__ inline void issue_shared_product(Accumulator (&d)[kN8][4], SharedAddress a, int a_slab_bytes,
                                            SharedAddress b) {
  constexpr int kSlabBytes = kN8 * 8 * 128;
  if (has_wgmma()) {
    const uint64_t a_origin = slab_descriptor(a), b_origin = slab_descriptor(b);
    if constexpr (kAdds) fence_registers(d);
    wgmma_fence();
    shared_wgmma<T, kAdds>(d, a_origin, b_origin);
#pragma unroll
    for (int i = 1; i < kSteps; ++i) {
      const int slab = i / kStepsPerSlab, step = i % kStepsPerSlab * 32;
      shared_wgmma<T, true>(d, a_origin + uint32_t(slab * a_slab_bytes) / 16 + step / 16,
                            b_origin + (slab * kSlabBytes + step) / 16);
    }
    wgmma_commit();
  } else {
    const SharedAddress rows = a + threadIdx.x / kWarpSize % 4 * 16 * 128 + Slab::operand_offset();
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      uint32_t step[1][4];
      load_matrices(step[0],
                    Slab::skip_chunks(rows + i / kStepsPerSlab * a_slab_bytes, i % kStepsPerSlab * 2));
      i == 0 ? issue_product<T, kAdds>(d, step, b, 0) : issue_product<T, true>(d, step, b, i);
    }
  }
}

// Starts d += a * b for a b that has a row for each of the 16 * kSteps values of k, as the values of
// attention do. Each slab holds 64 of its columns, and each part of d is one wgmma wide.
template <class T, int kParts, int kN8, int kSteps>
__device__ inline void issue_transposed_product(float (&d)[kParts][kN8][4], uint32_t (&a)[kSteps][4],
                                                SharedAddress b) {
  constexpr int kStepBytes = 16 * 128, kSlabBytes = kSteps * kStepBytes;
  if (has_wgmma()) {
    const uint64_t origin = slab_descriptor(b, kSlabBytes);
    fence_registers(a);
#pragma unroll
    for (int part = 0; part < kParts; ++part) fence_registers(d[part]);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kSteps * kParts; ++i) {
      const int step = i / kParts, part = i % kParts;
      wgmma<T, true, true>(d[part], a[step], origin + (step * kStepBytes + part * kN8 / 8 * kSlabBytes) / 16);
    }
    wgmma_commit();
  } else {
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
#pragma unroll
      for (int j = 0; j < kParts * kN8; j += 2) {
        const SharedAddress step =
            b + Slab::transposed_operand_offset() + j / 8 * kSlabBytes + i * kStepBytes;
        uint32_t columns[4];
        load_matrices_transposed(columns, Slab::skip_chunks(step, j % 8));
        mma<T>(d[j / kN8][j % kN8], a[i], columns[0], columns[2]);
        mma<T>(d[j / kN8][j % kN8 + 1], a[i], columns[1], columns[3]);
      }
    }
  }
}

// A warp's 16 rows of an a that lies transposed, as a slab with a row for each k.
template <int kSteps>
__device__ inline void load_transposed_steps(uint32_t (&a)[kSteps][4], SharedAddress slab) {
  slab = Slab::skip_chunks(slab + Slab::transposed_operand_offset(), threadIdx.x / kWarpSize % 4 * 2);
#pragma unroll
  for (int i = 0; i < kSteps; ++i) load_matrices_transposed(a[i], slab + i * 16 * 128);
}

// issue_transposed_product() of one part, for such an a.
template <class T, int kSteps, int kN8>
__device__ inline void issue_shared_transposed_product(float (&d)[1][kN8][4], SharedAddress a,
                                                       SharedAddress b) {
  constexpr int kStepBytes = 16 * 128;
  if (has_wgmma()) {
    const uint64_t a_origin = slab_descriptor(a), b_origin = slab_descriptor(b);
    fence_registers(d[0]);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kSteps; ++i)
      shared_wgmma<T, true, true>(d[0], a_origin + i * kStepBytes / 16, b_origin + i * kStepBytes / 16);
    wgmma_commit();
  } else {
    uint32_t steps[kSteps][4];
    load_transposed_steps(steps, a);
    issue_transposed_product<T>(d, steps, b);
  }
}

// Until this returns, d holds nothing and b must stay as it is.
template <class Accumulator, int kN8>
__device__ inline void finish_product(Accumulator (&d)[kN8][4]) {
  if (kN8 > 1 && has_wgmma()) return wgmma_wait<0>(), fence_registers(d);
  // An arrival at a barrier can overtake loads of b, unless their results have been used.
  uint32_t mixed = 0;
#pragma unroll
  for (int j = 0; j < kN8; ++j) mixed ^= bits_as<uint32_t>(d[j][0]);
  if (mixed == 1) __nanosleep(0);
}

}  // namespace decodeops
