// Asks the CUDA runtime about a device, and whether this library can run on it.
#include <cuda_runtime.h>

#include <map>
#include <mutex>

#include "core/cuda_error.h"
#include "core/gpu.h"

namespace decodeops {
namespace {

constexpr int kAmpere = 80;
constexpr int kHopper = 90;

// Never launched. It is compiled as every kernel is, so the runtime picks the same code for it.
__global__ void probe() {}

void check(cudaError_t status, int index) {
  check_cuda(status, "CUDA ", DECODEOPS_CUDA_VERSION, " cannot use cuda:", index);
}

int attribute(cudaDeviceAttr which, int index) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, index), index);
  return value;
}

[[noreturn]] void explain_missing_code(int index) {
  cudaGetLastError();
  const int major = attribute(cudaDevAttrComputeCapabilityMajor, index);
  const int minor = attribute(cudaDevAttrComputeCapabilityMinor, index);
  if (10 * major + minor < kAmpere) {
    fail("decodeops needs compute capability 8.0 or later, but cuda:", index, " has ", major, ".", minor);
  }
  fail("decodeops was built for ", DECODEOPS_ARCHITECTURES, ", but cuda:", index, " is sm_", major, minor,
       ". Rebuild it in its source tree with: TORCH_CUDA_ARCH_LIST=", major, ".", minor,
       " pip install --force-reinstall --no-deps .");
}

int clusters_at_once(int size, const DeviceFacts& facts) {
  if (size == 1) return facts.multiprocessors;
  if (!facts.dependent_launch) return 0;
  cudaLaunchAttribute shape = {};
  shape.id = cudaLaunchAttributeClusterDimension;
  shape.val.clusterDim = {static_cast<unsigned>(size), 1, 1};
  const cudaLaunchConfig_t config = {dim3(size), dim3(1), static_cast<size_t>(facts.max_shared_bytes),
                                     nullptr,    &shape,  1};
  int clusters = 0;
  check(cudaFuncSetAttribute(probe, cudaFuncAttributeMaxDynamicSharedMemorySize, facts.max_shared_bytes),
        facts.index);
  check(cudaOccupancyMaxActiveClusters(&clusters, probe, &config), facts.index);
  return clusters;
}

DeviceFacts look_up(int index) {
  cudaFuncAttributes code{};
  const cudaError_t status = cudaFuncGetAttributes(&code, probe);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
      status == cudaErrorUnsupportedPtxVersion) {
    explain_missing_code(index);
  }
  check(status, index);

  DeviceFacts facts;
  facts.index = index;
  facts.multiprocessors = attribute(cudaDevAttrMultiProcessorCount, index);
  facts.max_shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, index);
  facts.dependent_launch = code.ptxVersion >= kHopper;
  facts.has_tma = code.ptxVersion == kHopper;
  facts.has_wgmma = code.ptxVersion == kHopper && code.binaryVersion == kHopper;
  for (int size = 1; size <= kMaxClusterSize; ++size) facts.clusters[size] = clusters_at_once(size, facts);
  return facts;
}

}  // namespace

const DeviceFacts& device_facts(int index) {
  static std::mutex mutex;
  static std::map<int, DeviceFacts> known;
  const std::lock_guard<std::mutex> lock(mutex);
  auto found = known.find(index);
  if (found == known.end()) found = known.emplace(index, look_up(index)).first;
  return found->second;
}

}  // namespace decodeops
