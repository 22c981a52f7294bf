// Chooses the strip kernel's shape, and launches it.
#include <algorithm>

#include "device/launch.cuh"
#include "gemv/places.cuh"
#include "gemv/strips/kernel.cuh"

namespace decodeops::gemv {
namespace {

int most_tiles(const StripCall& call) { return call.panel_rows <= 2 * kUnitRows ? 2 : kMostPanelTiles; }
int warps_of(const StripCall& call) { return call.teams * call.members.value; }
int shared_bytes_of(const StripCall& call) {
  return call.affine_offset + call.teams * kMostPanelRows * sizeof(Affine);
}

// Every multiprocessor gets as many rows, in the tallest panels that give it eight warps. More warps would
// only repeat the work at a stream's two ends, and take the registers that the next kernel needs to start.
void choose_panels(StripCall& call, const DeviceFacts& device) {
  constexpr int kWarps = 8;
  const int64_t rows = ceil_div<int64_t>(int64_t{call.n} * call.batches, device.multiprocessors);
  const int strips = ceil_div(call.k, kUnitRowBytes);
  const int64_t panels = std::max<int64_t>(ceil_div<int64_t>(rows, kMostPanelRows), kWarps / strips);
  const int tallest = std::max(kUnitRows, round_up<int>(ceil_div(rows, panels), 4));
  call.panel_rows = round_up(ceil_div(call.n, ceil_div(call.n, tallest)), 4);  // Even, within a matrix

  // Behind a single tile of weights, x takes half of a warp's time. Many panels fill the registers anyway.
  const int warps = rows <= kUnitRows ? 12 : panels == 1 ? kWarps : kMostStripWarps;
  call.members = Divisor(std::min<int>(strips, warps / std::min<int64_t>(panels, 8)));
  call.teams = call.members.value == 1 ? 4 : 1;
}

void lay_out(StripCall& call) {
  call.strip_step = call.members.value * kUnitRowBytes;
  // Weights pass through L2 more slowly if they are prefetched, which only a long stream makes up for.
  call.prefetch_rows = call.k > 2 * call.strip_step ? call.panel_rows : kUnitRows;
  call.stage_bytes = kStripXUnitBytes + ceil_div(call.panel_rows, kUnitRows) * kUnitBytes;
  call.ring_bytes = strip_stages(most_tiles(call)) * call.stage_bytes;
  call.affine_offset = warps_of(call) * call.ring_bytes;
}

StripCall plan_strips(const Problem& problem, const DeviceFacts& device) {
  StripCall call = {};
  static_cast<Problem&>(call) = problem;
  call.tile_quads = Divisor(4 * call.m);
  call.writes_quads = bytes_of(call.out.dtype) == 2 && call.n % 4 == 0 && !call.gated && !call.residual.data;
  choose_panels(call, device);
  lay_out(call);
  // Only the largest teams can lack the memory, on a GPU that has little.
  while (shared_bytes_of(call) > device.max_shared_bytes) {
    call.members = Divisor(call.members.value - 1);
    lay_out(call);
  }
  return call;
}

LaunchShape shape_of(const StripCall& call, const DeviceFacts& device) {
  const dim3 grid(ceil_div(call.n, call.teams * call.panel_rows), call.batches);
  return kept_alone({grid, warps_of(call) * kWarpSize, shared_bytes_of(call)}, device);
}

template <class Strip>
void launch_strips(const StripCall& call, const Gpu& gpu) {
  const LaunchShape shape = shape_of(call, gpu.device);
  most_tiles(call) == 2 ? launch<strips_kernel<Strip, 2>>(gpu, shape, call)
                        : launch<strips_kernel<Strip, kMostPanelTiles>>(gpu, shape, call);
}

}  // namespace

void strips(const Problem& problem, const Gpu& gpu) {
  const StripCall call = plan_strips(problem, gpu.device);
  problem.x.dtype == DType::i8 ? launch_strips<Int8Strip>(call, gpu) : launch_strips<E4m3Strip>(call, gpu);
}

}  // namespace decodeops::gemv
