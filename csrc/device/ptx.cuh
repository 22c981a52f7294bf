// The library's inline PTX, but for warpgroup.cuh's. The tests' emulator replaces this file with host models.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>

namespace decodeops {

#ifdef __CUDA_ARCH__
constexpr int kArchitecture = __CUDA_ARCH__;
#else
constexpr int kArchitecture = 0;
#endif
constexpr bool kIsHopper = kArchitecture == 900;  // The one that register limits are tuned on
constexpr bool kConvertsFp8 = kArchitecture >= 890;

__device__ inline char* dynamic_shared() {
  extern __shared__ __align__(1024) char bytes[];
  return bytes;
}

// Inner loops keep addresses in this form: half the registers of a pointer, and open to bit tricks.
using SharedAddress = uint32_t;

__device__ inline SharedAddress shared_address(const void* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}

template <class T = uint4>
__device__ inline T load_shared(SharedAddress address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(address));
}

template <class T>
__device__ inline void store_shared(SharedAddress address, T value) {
  *static_cast<T*>(__cvta_shared_to_generic(address)) = value;
}

// Keeps a value in its register. The compiler would rather derive it from the thread index again in every
// iteration of a loop.
__device__ inline uint32_t pinned(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <class T>
__device__ inline T* pinned(T* global) {
  asm volatile("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
  return global;
}

// Touches every cache line of a kernel's parameters, whose first use would otherwise stall for a trip to L2.
template <class Params>
__device__ inline void warm_parameters(const Params& params) {
  uint32_t mixed = 0;
#pragma unroll
  for (size_t word = 0; word < sizeof(Params) / 4; word += 16)
    mixed ^= reinterpret_cast<const uint32_t*>(&params)[word];
  if (mixed == 1) __nanosleep(0);  // A use that the compiler cannot drop
}

// Dependent launch: a kernel may start while the one before it still runs.

// Returns once the kernels before this one have finished and their writes are visible.
__device__ inline void wait_for_prior_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// L2 is where writes become visible, so a prefetch can never make a later read stale.
__device__ inline void prefetch_line(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// Clusters: blocks that run at the same time and can read each other's shared memory. Launchers ask for
// none before Hopper.

__device__ inline void sync_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
}

// Without making writes visible, and so without waiting for stores to global memory.
__device__ inline void meet_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#endif
}

__device__ inline void store_to_block([[maybe_unused]] SharedAddress address, [[maybe_unused]] int block,
                                      [[maybe_unused]] float4 x) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; st.shared::cluster.v4.f32 [at], {%2, %3, %4, "
      "%5}; }" ::"r"(address),
      "r"(block), "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w)
      : "memory");
#endif
}

__device__ inline float4 load_from_block([[maybe_unused]] SharedAddress address, [[maybe_unused]] int block) {
  float4 out = {};
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .b32 at; mapa.shared::cluster.u32 at, %4, %5; ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, "
      "[at]; }"
      : "=f"(out.x), "=f"(out.y), "=f"(out.z), "=f"(out.w)
      : "r"(address), "r"(block)
      : "memory");
#endif
  return out;
}

__device__ inline uint64_t load_word_from_block([[maybe_unused]] SharedAddress address,
                                                [[maybe_unused]] int block) {
  uint64_t out = 0;
#if __CUDA_ARCH__ >= 900
  asm volatile("{ .reg .b32 at; mapa.shared::cluster.u32 at, %1, %2; ld.shared::cluster.b64 %0, [at]; }"
               : "=l"(out)
               : "r"(address), "r"(block)
               : "memory");
#endif
  return out;
}

// Asynchronous copies to shared memory.

// Copies the first `live_bytes` of 16, and writes zeros for the rest.
__device__ inline void copy_some_async(SharedAddress to, const void* from, int live_bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(live_bytes)
               : "memory");
}

// For 16 bytes that are read only once, and so should be the first to leave L2.
__device__ inline void stream_async(SharedAddress to, const void* from, bool is_live) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to), "l"(from),
               "r"(is_live ? 16 : 0), "l"(policy)
               : "memory");
}

// Copies 8 or 16 bytes, or if they are not live writes zeros and reads nothing.
template <int kBytes>
__device__ inline void copy_async(SharedAddress to, const void* from, bool is_live = true) {
  if constexpr (kBytes == 16) {
    copy_some_async(to, from, is_live ? 16 : 0);
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(to), "l"(from), "r"(is_live ? 8 : 0)
                 : "memory");
  }
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's newest kPending committed groups.
template <int kPending>
__device__ inline void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// __syncthreads() for warps that reach it from different branches.
__device__ inline void sync_warps() { asm volatile("barrier.sync 0;" ::: "memory"); }

// A barrier in shared memory that some warps arrive at and others wait for. Its phases alternate 0, 1.
struct alignas(8) Barrier {
  uint64_t state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Returns once the phase with this parity has ended.
  __device__ void wait(int parity) {
#if __CUDA_ARCH__ >= 900
#define DECODEOPS_POLL "try_wait"
#else
#define DECODEOPS_POLL "test_wait"
#endif
    asm volatile("{ .reg .pred done; poll: mbarrier." DECODEOPS_POLL
                 ".parity.shared.b64 done, [%0], %1; @!done bra poll; }" ::"r"(shared_address(this)),
                 "r"(parity)
                 : "memory");
#undef DECODEOPS_POLL
  }
};

// A whole warp copies a block of memory. Each lane arrives at the barrier, whose phase ends when the bytes
// have landed.
__device__ inline void copy_block_async(void* shared, const void* global, int bytes, Barrier& landed) {
  const uint32_t barrier = shared_address(&landed), lane = threadIdx.x % 32;
#if __CUDA_ARCH__ >= 900
  if (lane != 0) return landed.arrive();
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          shared_address(shared)),
      "l"(global), "r"(bytes), "r"(barrier)
      : "memory");
#else
  for (int byte = lane * 16; byte < bytes; byte += 32 * 16) {
    copy_async<16>(shared_address(shared) + byte, static_cast<const char*>(global) + byte);
  }
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
#endif
}

// Tensor cores.

// Loads four 8 x 8 matrices of 16-bit elements. Lane 8i + r gives the address of row r of matrix i.
__device__ inline void load_matrices(uint32_t (&out)[4], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(row)
               : "memory");
}

__device__ inline void load_matrices_transposed(uint32_t (&out)[4], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(row)
               : "memory");
}

__device__ inline uint32_t transpose_matrix(uint32_t pair) {
  uint32_t out;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(out) : "r"(pair));
  return out;
}

// c[16 x 8] += a[16 x 16] * b[16 x 8], for T = half or nv_bfloat16.
template <class T>
__device__ inline void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define DECODEOPS_MMA(type)                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, half>) {
    DECODEOPS_MMA("f16");
  } else {
    DECODEOPS_MMA("bf16");
  }
#undef DECODEOPS_MMA
}

// Arithmetic.

// Any function of three bit vectors in one instruction. Left alone, the compiler spends two where two
// operands are constants. kTable is the function's value at (0xF0, 0xCC, 0xAA).
template <int kTable>
__device__ inline uint32_t logic3(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t out;
  asm("lop3.b32 %0, %1, %2, %3, %4;" : "=r"(out) : "r"(a), "r"(b), "r"(c), "n"(kTable));
  return out;
}

// Within two ulps; results below the normal range become 0.
__device__ inline float fast_exp2(float x) {
  float out;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(out) : "f"(x));
  return out;
}

// Within 2^-22 near 1, and two ulps elsewhere; arguments below the normal range count as 0.
__device__ inline float fast_log2(float x) {
  float out;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(out) : "f"(x));
  return out;
}

}  // namespace decodeops
