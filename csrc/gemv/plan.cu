// Chooses the shapes of the GEMV kernels. Costs are rough times on an H200, in microseconds.
#include "gemv/narrow.cuh"
#include "gemv/wide.cuh"

namespace decodeops::gemv {
namespace {

int most_splits(const Call& call, const DeviceFacts& device) {
  int splits = std::min(call.chunks, kMaxClusterSize);
  while (device.clusters[splits] == 0) --splits;
  return splits;
}

float cost_of_cluster(const Call& call) { return call.splits > 1 ? tune("ADDC", 12) * 0.1f : 0; }

void lay_out(NarrowCall& call, int unit_inputs) {
  const int tiles = ceil_div(call.panel_rows, kUnitRows);
  call.x_bytes = 2 * call.split_chunks * unit_inputs;
  call.x_pitch = call.x_bytes + 64;  // Two columns that are read together share no bank
  call.scales_offset = call.x_offset + call.columns * call.x_pitch;
  call.sums_offset = call.scales_offset + call.sides.window_bytes(tiles * kUnitRows);
  call.affine_offset = call.sums_offset + (kNarrowWarps + tiles) * call.columns * kUnitRows * sizeof(float);
  call.shared_bytes = call.affine_offset + tiles * kUnitRows * sizeof(Affine);
}

// Takes as few whole waves of blocks as shared memory allows. Returns their number, or 0 if none do.
int choose_panels(NarrowCall& call, int unit_inputs, const DeviceFacts& device) {
  call.sides.size_windows(call.split_chunks * unit_inputs);
  call.panel_rows = 0;
  lay_out(call, unit_inputs);
  const int row_bytes = call.sides.window_bytes(1) + call.columns * sizeof(float) + sizeof(Affine);
  const int most_rows = std::min(
      kNarrowThreads, (device.max_shared_bytes - call.shared_bytes) / row_bytes / kUnitRows * kUnitRows);
  if (most_rows < kUnitRows) return 0;

  const int clusters = device.clusters[call.splits];
  const int64_t waves = ceil_div<int64_t>(int64_t{ceil_div(call.n, most_rows)} * call.batches, clusters);
  call.panel_rows = std::max<int>(kUnitRows, ceil_div<int64_t>(call.n, waves * clusters / call.batches));
  if (call.m > tune("ROUND", 0))
    call.panel_rows = round_up(call.panel_rows, 4);  // For whole vectors of outputs
  lay_out(call, unit_inputs);
  return static_cast<int>(std::min<int64_t>(waves, INT32_MAX));
}

}  // namespace

std::optional<NarrowCall> plan_narrow(const Call& common, int unit_inputs, int stages,
                                      const DeviceFacts& device) {
  if (common.m > kMaxNarrowColumns / common.terms) return {};
  NarrowCall call = {};
  static_cast<Call&>(call) = common;
  call.columns = call.m * call.terms;
  call.x_offset = kNarrowWarps * stages * kUnitBytes;
  const auto units_per_warp = [](const NarrowCall& c) {
    return ceil_div(ceil_div(c.panel_rows, kUnitRows) * c.split_chunks, kNarrowWarps);
  };

  std::optional<NarrowCall> best;
  float best_cost = INFINITY;
  for (int splits = 1; splits <= most_splits(call, device); ++splits) {
    if (tune("SPLITS", splits) != splits) continue;
    call.split_k(splits);
    const int waves = choose_panels(call, unit_inputs, device);
    if (waves == 0) continue;
    const float x_cost = call.columns * call.x_bytes / (tune("XC", 30) * 1e3f);
    const float cost =
        waves * (2 + x_cost + units_per_warp(call) * (call.columns > 8 ? 1.3f : 1) + cost_of_cluster(call));
    if (cost < best_cost) best = call, best_cost = cost;
    if (waves == 1 && x_cost < 1) break;  // More splits have nothing left to save
  }
  if (!best) return {};

  best->warp_units = Divisor(units_per_warp(*best));
  best->split_divisor = Divisor(best->splits);
  best->chunk_divisor = Divisor(best->split_chunks);
  best->panel_quads = Divisor(ceil_div(best->panel_rows, 4));
  while ((1 << best->x_rows_log2) < best->m) ++best->x_rows_log2;
  return best;
}

WideCall plan_wide(const Call& common, int unit_inputs, int (*shared_bytes)(const WideCall&),
                   const DeviceFacts& device) {
  WideCall call = {};
  static_cast<Call&>(call) = common;
  call.sides.size_windows(kWindowUnits * unit_inputs);
  call.slab_stages = 2;
  const int row_tiles = ceil_div(call.n, kWideRows);

  // Keeps whichever is cheaper.
  WideCall best;
  float best_cost = INFINITY;
  const auto consider = [&](int bands, int splits) {
    call.bands = bands;
    call.split_k(splits);
    call.tile_rows = 8 * bands / columns_per_row(call);
    call.column_tiles = ceil_div(call.m, call.tile_rows);
    if (bands > 2 && shared_bytes(call) > device.max_shared_bytes) return;
    const auto in_turn = static_cast<float>(ceil_div<int64_t>(
        int64_t{call.batches} * row_tiles * call.column_tiles, device.clusters[call.splits]));
    const float sharing = in_turn > 1 && wide_blocks_per_multiprocessor(bands) > 1 ? 0.8f : 1;
    const float unit_cost = 0.8f + 0.055f * bands, block_cost = 1 + 0.06f * bands + cost_of_cluster(call);
    const float cost = in_turn * sharing * (block_cost + call.split_chunks * unit_cost);
    if (cost < best_cost) best = call, best_cost = cost;
  };

  // The splits set the order of the sums, so under batch_invariant they are those of a single row.
  int fewest = 1, most = most_splits(call, device);
  if (call.batch_invariant) {
    call.m = 1;
    for (int splits = fewest; splits <= most; ++splits) consider(2, splits);
    fewest = most = best.splits;
    best_cost = INFINITY;
  }
  if (tune("SPLITS", 0)) fewest = most = tune("SPLITS", 0);
  call.m = std::min(
      common.m, 4096 / columns_per_row(call));  // Longer inputs go in passes, which bounds the scratch memory
  for (int bands = 2; bands <= 16 && (bands == 2 || 4 * bands / columns_per_row(call) < call.m); bands *= 2) {
    if (tune("BANDS", bands) != bands) continue;
    for (int splits = fewest; splits <= most; ++splits) consider(bands, splits);
  }

  const int budget = (device.max_shared_bytes - 1024) / wide_blocks_per_multiprocessor(best.bands);
  for (call = best; call.slab_stages < kMaxSlabStages; best = call) {
    ++call.slab_stages;
    if (shared_bytes(call) > budget) break;
  }
  best.tile_bytes = int64_t{best.chunks} * unit_inputs * 2 * 8 * best.bands;
  return best;
}

}  // namespace decodeops::gemv
