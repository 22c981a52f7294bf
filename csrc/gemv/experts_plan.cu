// Chooses the expert kernel's shape. Only sizes are known here: the ids stay on the device.
#include <algorithm>

#include "gemv/experts_call.cuh"
#include "gemv/stream.cuh"

namespace decodeops::gemv {
namespace {

constexpr int kBlocksPerMultiprocessor = 2;
constexpr int kLeastXBytes = 32 * 1024;
constexpr int kMostWindowBytes = 1536;

void size_windows(ExpertCall& call, const UnitFacts& unit) {
  for (int windows = 1;; ++windows) {
    call.window_chunks = ceil_div(call.split_chunks, windows);
    call.sides.size_windows(call.window_chunks * unit.inputs);
    call.window_bytes = call.sides.window_bytes(unit.scale_rows);
    if (call.window_bytes <= kMostWindowBytes || call.window_chunks == 1) break;
  }
  call.has_short_windows = (call.split_chunks - 1) % call.window_chunks + 1 < unit.stages;
}

// With few experts in use there are too few tiles to keep memory busy, so the members of a team share K. They
// cannot wait for each other's inputs, so x must then fit whole.
void choose_splits(ExpertCall& call, const UnitFacts& unit, int64_t warps, const DeviceFacts& device) {
  const auto pays = [&](int splits) {
    return warps * splits <= kMaxExpertWarps * device.multiprocessors && call.chunks >= 2 * splits &&
           splits * (1 + call.gated) <= kMaxExpertWarps &&
           int64_t{call.m} * round_up(call.chunks, splits) * 2 * unit.inputs <= device.max_shared_bytes / 7;
  };
  while (!call.batch_invariant && !call.combines() && pays(2 * call.splits)) call.splits *= 2;
  call.split_chunks = ceil_div(call.chunks, call.splits);
}

void choose_teams(ExpertCall& call, int experts, const DeviceFacts& device) {
  call.members = Divisor(call.combines() ? call.routing.top_k : call.splits * (1 + call.gated));
  const int tiles = ceil_div(call.outputs, kUnitRows);
  call.teams = std::min(
      {kMaxExpertWarps / call.members.value, tiles, ceil_div(experts * tiles, device.multiprocessors)});
  call.rounds = ceil_div(tiles, call.teams);
}

// Returns the size of it all. x gets what the rest leaves of a block's share of a multiprocessor.
int lay_out(ExpertCall& call, const UnitFacts& unit, const DeviceFacts& device) {
  const int warps = call.teams * call.members.value, chunk_bytes = 2 * unit.inputs;
  const auto place = [&](int x_bytes) {
    call.x_offset = warps * unit.stages * kUnitBytes;
    call.scales_offset = call.x_offset + x_bytes;
    call.sums_offset = call.scales_offset + warps * 2 * call.window_bytes;
    call.addends_offset = call.sums_offset + warps * kWarpSize * sizeof(float4);
    call.lists_offset = call.addends_offset + warps * kWarpSize * sizeof(float);
    call.progress_offset = call.lists_offset + warps * kMaxExpertColumns * sizeof(int16_t);
    call.counts_offset = call.progress_offset + warps * sizeof(Progress);
    call.ids_offset = call.counts_offset + call.batches * sizeof(int);
    return call.ids_offset + std::min(call.pairs, kPairsAtOnce) * static_cast<int>(sizeof(int16_t));
  };
  const int rest = place(0), share = (device.max_shared_bytes + 1024) / kBlocksPerMultiprocessor - 1024;
  const int room = std::clamp(kLeastXBytes, share - rest, device.max_shared_bytes - rest);
  const int row_chunks = call.splits * call.split_chunks;
  const int columns = std::min(call.combines() ? call.pairs : call.m, 8 * unit.bands);
  call.x_chunks = std::min(room / chunk_bytes, columns * row_chunks);
  call.pass_columns = Divisor(std::min(columns, call.x_chunks / (call.splits > 1 ? row_chunks : 1)));
  return place(call.x_chunks * chunk_bytes);
}

}  // namespace

LaunchShape plan_experts(ExpertCall& call, const UnitFacts& unit, const DeviceFacts& device) {
  call.top_k = Divisor(call.routing.top_k);
  call.pairs = call.m * call.routing.top_k;
  call.has_factors = call.alpha.data || call.routing.input_scales.data;
  call.outputs = call.gated ? call.n / 2 : call.n;
  call.band_cost = unit.inputs / 64;  // A band takes an MMA for every 16 inputs

  const int experts = call.combines() ? 1 : std::min(call.batches, call.pairs);  // At most
  choose_splits(call, unit, int64_t{experts} * ceil_div(call.n, kUnitRows), device);
  choose_teams(call, experts, device);
  size_windows(call, unit);
  const int shared_bytes = lay_out(call, unit, device);

  call.blocks = Divisor(std::min(experts * call.rounds, kBlocksPerMultiprocessor * device.multiprocessors));
  const dim3 grid = call.has_one_token() ? dim3(call.rounds, call.combines() ? 1 : call.pairs)
                                         : dim3(call.blocks.value, ceil_div(call.pairs, kPairsAtOnce));
  return {grid, call.teams * call.members.value * kWarpSize, shared_bytes};
}

}  // namespace decodeops::gemv
