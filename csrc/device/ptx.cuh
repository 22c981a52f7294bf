// The inline PTX that any kernel may use. The tests' emulator replaces this file with host models.
#pragma once

#include "device/ptx/arithmetic.cuh"
#include "device/ptx/caching.cuh"
#include "device/ptx/cluster.cuh"
#include "device/ptx/copies.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/ptx/registers.cuh"
#include "device/ptx/shared.cuh"
#include "device/ptx/tensor_cores.cuh"
#include "device/ptx/tma.cuh"
#include "device/ptx/wgmma.cuh"

namespace decodeops {

#ifdef __CUDA_ARCH__
constexpr int kArchitecture = __CUDA_ARCH__;
#else
constexpr int kArchitecture = 0;
#endif
constexpr bool kIsHopper = kArchitecture == 900;  // The one that register limits are tuned on
constexpr bool kConvertsFp8 = kArchitecture >= 890;

}  // namespace decodeops
