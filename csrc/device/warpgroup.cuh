// A 64-row matrix product by four neighbouring warps: wgmma on Hopper, and the same result from mma.sync
// everywhere else.
#pragma once

#include "device/convert.cuh"
#include "device/tile.cuh"

namespace decodeops {

// The B operand lies in shared memory as slabs of 64 values of k, one after the other. A slab is a swizzled
// tile with a row for each column of B, on a 1024-byte boundary.
using Slab = Swizzled<128>;
constexpr int kStepsPerSlab = 4;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// clang-format off
#define DECODEOPS_D8(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3]), \
                        "+f"(d[i + 1][0]), "+f"(d[i + 1][1]), "+f"(d[i + 1][2]), "+f"(d[i + 1][3])
#define DECODEOPS_D16(i) DECODEOPS_D8(i), DECODEOPS_D8(i + 2)
#define DECODEOPS_D32(i) DECODEOPS_D16(i), DECODEOPS_D16(i + 4)
#define DECODEOPS_D64(i) DECODEOPS_D32(i), DECODEOPS_D32(i + 8)
#define DECODEOPS_R8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define DECODEOPS_R16 DECODEOPS_R8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define DECODEOPS_R32 DECODEOPS_R16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define DECODEOPS_R64 DECODEOPS_R32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
                                    ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define DECODEOPS_WGMMA_OF(type, n, registers, inputs)                                               \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                       \
               " {" DECODEOPS_R##registers "}, " inputs ", 1, 1, 0;"                                 \
               : DECODEOPS_D##registers(0)                                                           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAccumulate}) : "memory")
#define DECODEOPS_WGMMA(n, registers, inputs)                                                        \
  if constexpr (kBands * 8 == n && kIsHalf<T>) DECODEOPS_WGMMA_OF("f16", n, registers, inputs);      \
  if constexpr (kBands * 8 == n && !kIsHalf<T>) DECODEOPS_WGMMA_OF("bf16", n, registers, inputs)
// clang-format on

template <class T, bool kAccumulate, int kBands>
__device__ inline void wgmma(float (&d)[kBands][4], const uint32_t (&a)[4], uint64_t b) {
  DECODEOPS_WGMMA(16, 8, "{%8, %9, %10, %11}, %12, %13");
  DECODEOPS_WGMMA(32, 16, "{%16, %17, %18, %19}, %20, %21");
  DECODEOPS_WGMMA(64, 32, "{%32, %33, %34, %35}, %36, %37");
  DECODEOPS_WGMMA(128, 64, "{%64, %65, %66, %67}, %68, %69");
}

#endif

// Starts d = a * b, for kSteps steps of 16 values of k, from b's step `first_step` on. Each warp gives 16
// rows of a, and gets those rows of d in bands of 8 columns, both laid out as for mma.sync. With kAdds it is
// d += a * b, which may follow another product into d without a wait.
template <class T, bool kAdds = false, int kBands, int kSteps>
__device__ inline void start_product(float (&d)[kBands][4], uint32_t (&a)[kSteps][4], SharedAddress b,
                                     int first_step) {
  constexpr int kSlabBytes = kBands * 8 * 128;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr uint64_t kSlabLayout = uint64_t{1} << 62 | uint64_t{1024 / 16} << 32 | 1 << 16;
  const uint64_t origin = kSlabLayout | (b & 0x3FFFF) / 16;
  const auto descriptor = [&](int step) {
    return origin + (step / kStepsPerSlab * kSlabBytes + step % kStepsPerSlab * 32) / 16;
  };
  // The empty statements keep the compiler from moving a register's use across the fence or the wait.
#pragma unroll
  for (int i = 0; i < 4 * kSteps; ++i) asm volatile("" : "+r"(a[i / 4][i % 4]));
  if constexpr (kAdds) {
#pragma unroll
    for (int i = 0; i < 4 * kBands; ++i) asm volatile("" : "+f"(d[i / 4][i % 4]));
  }
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  wgmma<T, kAdds>(d, a[0], descriptor(first_step));
#pragma unroll
  for (int i = 1; i < kSteps; ++i) wgmma<T, true>(d, a[i], descriptor(first_step + i));
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
#else
  if constexpr (!kAdds) {
#pragma unroll
    for (int i = 0; i < 4 * kBands; ++i) d[i / 4][i % 4] = 0;
  }
#pragma unroll
  for (int i = 0; i < kSteps; ++i) {
    const SharedAddress slab = b + Slab::operand_offset() + (first_step + i) / kStepsPerSlab * kSlabBytes;
#pragma unroll
    for (int band = 0; band < kBands; band += 2) {
      uint32_t columns[4];
      load_matrices(columns, Slab::skip_chunks(slab, (first_step + i) % kStepsPerSlab * 2) + band * 8 * 128);
      mma<T>(d[band], a[i], columns[0], columns[2]);
      mma<T>(d[band + 1], a[i], columns[1], columns[3]);
    }
  }
#endif
}

// Waits for all but the newest kPending products, which frees the registers of their a.
template <int kPending>
__device__ inline void wait_for_products() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
#endif
}

// A thread that has written part of a B operand calls this before the barrier that hands it over.
__device__ inline void publish_operand() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Until this returns, d holds nothing and b must stay as it is.
template <int kBands>
__device__ inline void finish_product([[maybe_unused]] float (&d)[kBands][4]) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (int i = 0; i < 4 * kBands; ++i) asm volatile("" : "+f"(d[i / 4][i % 4]));
#endif
}

}  // namespace decodeops
