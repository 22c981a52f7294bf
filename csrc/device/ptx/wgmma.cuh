// Hopper's warpgroup MMA, with A in registers. device/warpgroup.cuh has the product that runs on every GPU.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>

namespace decodeops {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__device__ constexpr bool has_wgmma() { return true; }
#define DECODEOPS_ON_HOPPER(...) asm volatile(__VA_ARGS__)
#else
__device__ constexpr bool has_wgmma() { return false; }
#define DECODEOPS_ON_HOPPER(...) (void)0
#endif

// Orders the accesses to registers before it and the wgmmas after it.
__device__ inline void wgmma_fence() { DECODEOPS_ON_HOPPER("wgmma.fence.sync.aligned;" :: : "memory"); }

__device__ inline void wgmma_commit() {
  DECODEOPS_ON_HOPPER("wgmma.commit_group.sync.aligned;" :: : "memory");
}

// Waits for all but the newest kPending committed groups, which frees the registers of their A.
template <int kPending>
__device__ inline void wgmma_wait() {
  DECODEOPS_ON_HOPPER("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving these registers' other uses across a wgmma's fence or wait.
template <class T, int kCount>
__device__ inline void fence_registers([[maybe_unused]] T (&fragments)[kCount][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      DECODEOPS_ON_HOPPER("" : "+f"(fragments[i / 4][i % 4]));
    } else {
      DECODEOPS_ON_HOPPER("" : "+r"(fragments[i / 4][i % 4]));
    }
  }
}

// clang-format off
#define DECODEOPS_D4(c, i) c(d[i][0]), c(d[i][1]), c(d[i][2]), c(d[i][3])
#define DECODEOPS_D16(c) DECODEOPS_D4(c, 0), DECODEOPS_D4(c, 1)
#define DECODEOPS_D32(c) DECODEOPS_D16(c), DECODEOPS_D4(c, 2), DECODEOPS_D4(c, 3)
#define DECODEOPS_D48(c) DECODEOPS_D32(c), DECODEOPS_D4(c, 4), DECODEOPS_D4(c, 5)
#define DECODEOPS_D64(c) DECODEOPS_D48(c), DECODEOPS_D4(c, 6), DECODEOPS_D4(c, 7)
#define DECODEOPS_D80(c) DECODEOPS_D64(c), DECODEOPS_D4(c, 8), DECODEOPS_D4(c, 9)
#define DECODEOPS_D96(c) DECODEOPS_D80(c), DECODEOPS_D4(c, 10), DECODEOPS_D4(c, 11)
#define DECODEOPS_D112(c) DECODEOPS_D96(c), DECODEOPS_D4(c, 12), DECODEOPS_D4(c, 13)
#define DECODEOPS_D128(c) DECODEOPS_D112(c), DECODEOPS_D4(c, 14), DECODEOPS_D4(c, 15)
#define DECODEOPS_R16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define DECODEOPS_R32 DECODEOPS_R16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define DECODEOPS_R48 DECODEOPS_R32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define DECODEOPS_R64 DECODEOPS_R48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define DECODEOPS_R80 DECODEOPS_R64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define DECODEOPS_R96 DECODEOPS_R80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define DECODEOPS_R112 DECODEOPS_R96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define DECODEOPS_R128 DECODEOPS_R112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define DECODEOPS_WGMMA_OF(type, c, n, shape_and_types, operands)                                         \
  if constexpr (kN8 * 8 == n && std::is_same_v<T, type>)                                                  \
    DECODEOPS_ON_HOPPER("wgmma.mma_async.sync.aligned.m64n" #n shape_and_types " {" DECODEOPS_R##n "}, "  \
                        operands ";" : DECODEOPS_D##n(c)                                                  \
                        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAccumulate}),      \
                          "n"(int{kTransposed}) : "memory")
#define DECODEOPS_WGMMA(n, inputs, transposed)                                                            \
  DECODEOPS_WGMMA_OF(half, "+f", n, "k16.f32.f16.f16", inputs ", 1, 1, " transposed);                     \
  DECODEOPS_WGMMA_OF(__nv_bfloat16, "+f", n, "k16.f32.bf16.bf16", inputs ", 1, 1, " transposed);          \
  DECODEOPS_WGMMA_OF(__nv_fp8_e4m3, "+f", n, "k32.f32.e4m3.e4m3", inputs ", 1, 1");                       \
  DECODEOPS_WGMMA_OF(int8_t, "+r", n, "k32.s32.s8.s8", inputs)
// clang-format on

// Starts d[64 x 8 kN8] = a * b, or with kAccumulate d += a * b, over 32 bytes of k. `b` is a shared-memory
// descriptor. It has a row for each column of d, or if it is kTransposed, for each k.
template <class T, bool kAccumulate, bool kTransposed = false, class Accumulator, int kN8>
__device__ inline void wgmma([[maybe_unused]] Accumulator (&d)[kN8][4],
                             [[maybe_unused]] const uint32_t (&a)[4], [[maybe_unused]] uint64_t b) {
  static_assert(kN8 % 2 == 0 && kN8 <= 16 && (sizeof(T) == 2 || !kTransposed));
  DECODEOPS_WGMMA(16, "{%8, %9, %10, %11}, %12, %13", "%14");
  DECODEOPS_WGMMA(32, "{%16, %17, %18, %19}, %20, %21", "%22");
  DECODEOPS_WGMMA(48, "{%24, %25, %26, %27}, %28, %29", "%30");
  DECODEOPS_WGMMA(64, "{%32, %33, %34, %35}, %36, %37", "%38");
  DECODEOPS_WGMMA(80, "{%40, %41, %42, %43}, %44, %45", "%46");
  DECODEOPS_WGMMA(96, "{%48, %49, %50, %51}, %52, %53", "%54");
  DECODEOPS_WGMMA(112, "{%56, %57, %58, %59}, %60, %61", "%62");
  DECODEOPS_WGMMA(128, "{%64, %65, %66, %67}, %68, %69", "%70");
}

// clang-format off
#define DECODEOPS_SHARED_WGMMA_OF(type, c, n, shape_and_types, operands)                                  \
  if constexpr (kN8 * 8 == n && std::is_same_v<T, type>)                                                  \
    DECODEOPS_ON_HOPPER("wgmma.mma_async.sync.aligned.m64n" #n shape_and_types " {" DECODEOPS_R##n "}, "  \
                        operands ";" : DECODEOPS_D##n(c) : "l"(a), "l"(b), "n"(int{kAccumulate}),         \
                        "n"(int{kTransposed}) : "memory")
#define DECODEOPS_SHARED_WGMMA(n, inputs, transposed)                                                     \
  DECODEOPS_SHARED_WGMMA_OF(half, "+f", n, "k16.f32.f16.f16", inputs ", 1, 1, " transposed);              \
  DECODEOPS_SHARED_WGMMA_OF(__nv_bfloat16, "+f", n, "k16.f32.bf16.bf16", inputs ", 1, 1, " transposed);   \
  DECODEOPS_SHARED_WGMMA_OF(__nv_fp8_e4m3, "+f", n, "k32.f32.e4m3.e4m3", inputs ", 1, 1");                \
  DECODEOPS_SHARED_WGMMA_OF(int8_t, "+r", n, "k32.s32.s8.s8", inputs)
// clang-format on

// The same with `a` in shared memory too, laid out as `b` is.
template <class T, bool kAccumulate, bool kTransposed = false, class Accumulator, int kN8>
__device__ inline void shared_wgmma([[maybe_unused]] Accumulator (&d)[kN8][4], [[maybe_unused]] uint64_t a,
                                    [[maybe_unused]] uint64_t b) {
  static_assert(kN8 % 2 == 0 && kN8 <= 16);
  DECODEOPS_SHARED_WGMMA(16, "%8, %9, %10", "%11, %11");
  DECODEOPS_SHARED_WGMMA(32, "%16, %17, %18", "%19, %19");
  DECODEOPS_SHARED_WGMMA(48, "%24, %25, %26", "%27, %27");
  DECODEOPS_SHARED_WGMMA(64, "%32, %33, %34", "%35, %35");
  DECODEOPS_SHARED_WGMMA(80, "%40, %41, %42", "%43, %43");
  DECODEOPS_SHARED_WGMMA(96, "%48, %49, %50", "%51, %51");
  DECODEOPS_SHARED_WGMMA(112, "%56, %57, %58", "%59, %59");
  DECODEOPS_SHARED_WGMMA(128, "%64, %65, %66", "%67, %67");
}

}  // namespace decodeops
