// Decoder layers as one persistent kernel, with a block on every multiprocessor. docs/layers-kernel.md
// explains it. Formats and caches are chosen at run time, so there is one kernel for each dtype.
#pragma once

#include "device/fresh_thread_index.cuh"

#include "device/resident_launch.cuh"
#include "layers/attend.cuh"
#include "layers/epilogue.cuh"
#include "layers/producer.cuh"
#include "layers/schedule.cuh"

namespace decodeops::layers {

template <class T>
__device__ inline void run_math_warp(const Step& step, int warp) {
  TeamRing ring(step, warp / kTeamWarps);
  if (warp == kMathWarps - 1) schedule_attention(step);
  if (warp < step.tokens) look_up_token(step, warp);
#pragma unroll 1
  for (int layer = 0; layer < step.layer_count; ++layer) {
#pragma unroll 1
    for (int name = 0; name < kProducts; name = step.product_after(name)) {
      if (name == kOut) {
        sync_math_warps();  // A warp with little to do must not poll a set that has yet to be cleared
        attend<T>(step, step.layers[pinned(layer)], step.set_of(pinned(layer)), ring, warp_id());
      }
      const Product& product = step.products[name];
      if (name == kGateUp && product.is_routed && warp < step.tokens)
        route_token(step, pinned(layer), pinned(warp));
      for_each_sweep(product, [&](const Sweep& sweep) {
        visit_formats<T>([&](int index, auto tag) {
          if (index != product.format) return false;
          SlabMultiplier<typename decltype(tag)::Type>(product, step.set_of(pinned(layer)), warp)
              .run(sweep, ring);
          return true;
        });
      });
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1) layers_kernel(const __grid_constant__ Step step) {
  if (!has_tma()) return;  // It is not launched there
  const int warp = warp_id();
  Shared& own = shared();
  if (warp < step.stages && lane_id() == 0) {
    own.full[warp].init_unfenced(2 * kWarpSize), own.used[warp].init_unfenced(kMathWarps * kWarpSize);
    own.empty[warp].init(kWarpSize);
  }
  if (threadIdx.x == kThreads - 1)
    own.scheduled.init_unfenced(kWarpSize), own.task_ended.init(kEpilogueWarps * kWarpSize);
  if (warp >= kMathWarps + kTeams && lane_id() == 0)
    own.routed[warp % 2].init_unfenced(step.tokens * kWarpSize),
        own.weighed[warp % 2].init(step.tokens * kWarpSize);
  __syncthreads();
  let_next_kernel_start();

  if (warp < kMathWarps) {
    run_math_warp<T>(step, warp);
  } else if (warp < kMathWarps + kTeams) {
    Producer(step, warp - kMathWarps).run();
  } else {
    Epilogue<T>(step, warp - kMathWarps - kTeams).run();
  }
}

template <class T>
bool launch_step(const Step& step, const Gpu& gpu) {
  const LaunchShape shape = {dim3(1, gpu.device.multiprocessors), kThreads,
                             step.ring_offset + step.stages * step.stage_bytes};
  return launch_resident<layers_kernel<T>>(gpu, shape, step);
}

}  // namespace decodeops::layers
