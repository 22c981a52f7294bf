// What must be in scratch memory before any block of the persistent kernel starts.
#include "device/block.cuh"
#include "device/launch.cuh"
#include "layers/block.cuh"

namespace decodeops::layers {
namespace {

constexpr int kPrepareThreads = 256;

struct Call {
  uint4* exchanges;
  int chunks, hidden, guarded_norms;
  float* guards;
  const void* norms[2 * kMostLayers];
};

// Values are published under a norm's weight, but without its factor, so in fp16 they could overflow. A guard
// is a power of two that brings the largest weight below 1.
__global__ void __launch_bounds__(kPrepareThreads) prepare_kernel(const __grid_constant__ Call call) {
  wait_for_prior_kernels();
  let_next_kernel_start();
  for (int i = blockIdx.x * kPrepareThreads + threadIdx.x; i < call.chunks; i += gridDim.x * kPrepareThreads)
    call.exchanges[i] = {kMissing, kMissing, kMissing, kMissing};
  if (int(blockIdx.x) >= call.guarded_norms) return;
  float largest = 0x1p-24f;
  for (int i = threadIdx.x; i < call.hidden / 8; i += kPrepareThreads) {
    for (const float weight : load_octet(call.norms[blockIdx.x], i, DType::f16).value)
      largest = fmaxf(largest, fminf(fabsf(weight), 0x1p16f));
  }
  largest = reduce_block(largest, 0.0f, dynamic_shared(), [](float x) { return max_lanes(x); });
  if (threadIdx.x == 0) call.guards[blockIdx.x] = power_of_two(2 * 127 - 1 - exponent_field(largest));
}

}  // namespace

void prepare(const Step& step, const Gpu& gpu) {
  Call call = {step.exchanges, 3 * step.set_chunks, step.hidden, 0, step.norm_guards, {}};
  if (step.x.dtype == DType::f16) call.guarded_norms = 2 * step.layer_count;
  for (int i = 0; i < call.guarded_norms; ++i) call.norms[i] = step.layers[i / 2].norms[i % 2];
  const int blocks = std::max(call.guarded_norms, gpu.device.multiprocessors);
  launch<prepare_kernel>(gpu, {dim3(blocks), kPrepareThreads, kPrepareThreads / kWarpSize * sizeof(float)},
                         call);
}

}  // namespace decodeops::layers
