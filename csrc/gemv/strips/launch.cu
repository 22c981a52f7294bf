// Chooses the strip kernel's shape, and launches it.
#include <algorithm>
#include <optional>

#include "device/launch.cuh"
#include "gemv/places.cuh"
#include "gemv/strips/kernel.cuh"
#include "gemv/strips/launch.h"

namespace decodeops::gemv {
namespace {

constexpr int kMostRowsOfX = 2 * kUnitRows;

int strips_of(const Problem& problem) { return ceil_div(problem.k, kUnitRowBytes); }
int threads_of(const StripCall& call) { return call.teams * call.members.value * kWarpSize; }
int shared_bytes_of(const StripCall& call) { return call.barrier_offset + sizeof(Barrier); }

// Teams fetch the same x, so there are several only where the strips are too few for one.
void shape(StripCall& call, int panel_rows, int warps) {
  call.panel_rows = panel_rows;
  call.tiles = ceil_div(panel_rows, kUnitRows);
  call.members = Divisor(std::min(warps, strips_of(call) / call.splits));
  call.strip_step = call.members.value * call.splits * kUnitRowBytes;
  call.teams = std::min(warps / call.members.value, call.tiles);
  call.sums_bytes = call.tiles * call.tile_quads.value * sizeof(float4);
  call.sums_offset = call.teams * call.members.value * kStripStages * kStripStageBytes;
  call.inbox_offset = call.sums_offset + call.members.value * call.sums_bytes;
  call.affine_offset = call.inbox_offset + (call.splits - 1) * call.sums_bytes;
  call.barrier_offset = call.affine_offset + call.tiles * kUnitRows * sizeof(Affine);
}

// Takes as few whole waves of blocks as shared memory allows, with a thread for each row. Says if any do.
bool choose_panels(StripCall& call, int warps, const DeviceFacts& device) {
  int most_rows = warps * kWarpSize;
  for (; most_rows > 0; most_rows -= kUnitRows) {
    shape(call, most_rows, warps);
    if (most_rows <= threads_of(call) && shared_bytes_of(call) <= device.max_shared_bytes) break;
  }
  if (most_rows == 0) return false;
  const int clusters = device.clusters[call.splits];
  const int64_t waves = ceil_div<int64_t>(int64_t{ceil_div(call.n, most_rows)} * call.batches, clusters);
  const int rows = std::max<int>(kUnitRows, ceil_div<int64_t>(call.n, waves * clusters / call.batches));
  shape(call, round_up(rows, 4), warps);
  return true;
}

// A rough time on an H200, in microseconds. The weights must come from memory, they and x must cross from L2,
// where neighbouring blocks share some of their requests, and each warp must get through its units.
float cost_of(const StripCall& call, const DeviceFacts& device) {
  const float panels = 1.0f * ceil_div(call.n, call.panel_rows) * call.batches;
  const float waves = std::ceil(panels / device.clusters[call.splits]);
  const float weights = 1.0f * call.batches * call.n * call.k, x = panels * call.teams * call.m * call.k;
  const int units = ceil_div(strips_of(call), call.members.value * call.splits) *
                    (ceil_div(call.tiles, call.teams) + ceil_div(call.m, kUnitRows));
  return std::max({weights / 4.5e6f, (weights + x / 2) / 5.5e6f,
                   waves * units * (call.m > kUnitRows ? 0.45f : 0.33f)}) +
         waves * (call.splits > 1 ? 1.8f + 0.1f * call.splits : 1);
}

std::optional<StripCall> plan_strips(const Problem& problem, const DeviceFacts& device) {
  StripCall call = {};
  static_cast<Problem&>(call) = problem;
  call.tile_quads = Divisor(4 * call.m);
  call.writes_quads = bytes_of(call.out.dtype) == 2 && call.n % 4 == 0 && !call.gated && !call.residual.data;
  std::optional<StripCall> best;
  for (call.splits = 1; call.splits <= std::min(kMaxClusterSize, strips_of(call)); call.splits *= 2) {
    if (device.clusters[call.splits] == 0) break;
    for (const int warps : {kStripWarps, 8}) {  // Fewer leave room for the sums of more rows
      if (choose_panels(call, warps, device) && (!best || cost_of(call, device) < cost_of(*best, device)))
        best = call;
    }
  }
  return best;
}

template <template <int> class Strip>
void launch_strips(const StripCall& call, const Gpu& gpu) {
  const dim3 grid(ceil_div(call.n, call.panel_rows), call.splits, call.batches);
  // Beside the kernel before, an early start only pays if the whole stream is short.
  const bool stays_alone = call.constant_weights && call.k > call.strip_step;
  const int shared_bytes =
      std::max(shared_bytes_of(call), stays_alone ? gpu.device.solitary_shared_bytes() : 0);
  const LaunchShape shape = kept_apart({grid, threads_of(call), shared_bytes, call.splits}, gpu.device);
  call.m <= kUnitRows ? launch<strips_kernel<Strip, 1>>(gpu, shape, call)
                      : launch<strips_kernel<Strip, 2>>(gpu, shape, call);
}

}  // namespace

bool try_strips(const Problem& problem, DType weight_type, const Gpu& gpu) {
  if (problem.x.dtype != weight_type || weight_type == DType::e5m2 || problem.m > kMostRowsOfX ||
      problem.batch_invariant)
    return false;
  const std::optional<StripCall> call = plan_strips(problem, gpu.device);
  if (!call) return false;
  weight_type == DType::i8 ? launch_strips<Int8Strip>(*call, gpu) : launch_strips<E4m3Strip>(*call, gpu);
  return true;
}

}  // namespace decodeops::gemv
