#include "gemv/many_rows/plan.cuh"

#include <algorithm>
#include <numeric>

#include "device/tile_copy.cuh"

namespace decodeops::gemv {
namespace {

constexpr int kRingWeightBytes = 96 * 1024;  // More in flight only makes x wait longer
constexpr int kHeadStartBytes = 64 * 1024, kFirstLines = 512;
constexpr int kGroupWindowBytes = 32, kLeastGroupKTiles = 8;
constexpr int kMostExactKTiles = 512;  // Whose int8 products cannot overflow

// Returns the clusters of the grid, or 0 if some block would have no work.
int schedule(TileCall& call, const TileShape& shape, const DeviceFacts& device) {
  Scheduler& scheduler = call.scheduler;
  scheduler.rows = call.n, scheduler.columns = columns_of(call);
  scheduler.tile_rows = shape.rows, scheduler.tile_columns = shape.columns,
  scheduler.width_step = width_step(shape.most_width(), call.has_experts());
  scheduler.sharers = shape.sharers;
  scheduler.column_tiles = Divisor(ceil_div(scheduler.columns, shape.columns * shape.sharers));
  const int column_tiles = scheduler.column_tiles.value * shape.sharers;
  scheduler.column_step = round_up(ceil_div(scheduler.columns, column_tiles), 1 << call.terms_log2);
  scheduler.row_tiles = Divisor(ceil_div(call.n, shape.rows));
  scheduler.k_tiles = ceil_div(call.k, kTileInputs), scheduler.slices = shape.slices;
  scheduler.splits = Divisor(shape.splits),
  scheduler.split_k_tiles = ceil_div(scheduler.k_tiles, shape.splits);
  if (call.has_experts()) return device.clusters[shape.splits];
  if (scheduler.column_step * (column_tiles - 1) >= scheduler.columns) return 0;

  const int tiles = call.batches * scheduler.row_tiles.value * scheduler.column_tiles.value;
  const Waves waves = plan_waves(call, shape, tiles, device);
  scheduler.counts = {static_cast<int>(waves.whole_tiles), tiles};
  return static_cast<int>(waves.clusters);
}

void size_windows(TileCall& call, const FormatFacts& format) {
  const Scheduler& scheduler = call.scheduler;
  int k_tiles = format.scales == ScaleKind::blocks ? kBlockWindowKTiles : kMostExactKTiles;
  if (format.scales == ScaleKind::groups)
    k_tiles = static_cast<int>(std::clamp<int64_t>(
        int64_t{kGroupWindowBytes >> call.scales.entry_shift} * call.group.value / kTileInputs,
        call.scheduler.tile_columns <= kNarrowColumns && call.scales.entry_shift == 0 ? kLeastGroupKTiles : 1,
        k_tiles));
  if (format.scales == ScaleKind::groups && scheduler.slices > 1) k_tiles *= 2;
  call.window_k_tiles = k_tiles = std::min(
      round_up(k_tiles, scheduler.slices),
      scheduler.counts.whole > 0 || call.has_experts() ? scheduler.k_tiles : scheduler.split_k_tiles);
  const int step = std::gcd(k_tiles < scheduler.k_tiles ? k_tiles : 0,
                            scheduler.splits.value > 1 ? scheduler.split_k_tiles : 0);
  call.window_bytes =
      size_window(call, format.scales, scheduler.tile_rows, scheduler.tile_columns, k_tiles, step);
  call.windows = call.window_bytes ? std::clamp(12 / k_tiles + 1, 2, kMaxWindows) : 0;
  if (format.scales == ScaleKind::blocks && !call.windows) call.window_k_tiles = scheduler.k_tiles;
}

FirstLines::Grid first_tiles(const Scheduler& scheduler) {
  const int splits = scheduler.splits.value, column_tiles = scheduler.column_tiles.value;
  if (scheduler.counts.whole > 0) return {scheduler.tile_rows, splits, splits > 1, column_tiles};
  return {scheduler.tile_rows, 1, 0, column_tiles, scheduler.split_k_tiles * kTileInputs};
}

}  // namespace

Waves plan_waves(const Call& call, const TileShape& shape, int64_t tiles, const DeviceFacts& device) {
  const int64_t clusters = device.clusters[shape.splits * shape.sharers];
  const int k_tiles = ceil_div(call.k, kTileInputs);
  if (clusters == 0 || ceil_div(k_tiles, shape.splits) * (shape.splits - 1) >= k_tiles) return {};
  // A block ends after a tile whose K it shares. Under batch_invariant all tiles have the same splits.
  if (shape.slices > 1 || (shape.splits > 1 && call.batch_invariant))
    return {shape.splits > 1 ? 0 : tiles, tiles};
  const int64_t split_tiles = shape.splits > 1 ? tiles % (clusters * shape.splits) : 0;
  return {tiles - split_tiles, split_tiles > clusters ? 0 : std::min(tiles, clusters)};
}

LaunchShape lay_out(TileCall& call, const FormatFacts& format, const TileShape& shape,
                    const DeviceFacts& device) {
  const int clusters = schedule(call, shape, device);
  if (clusters == 0) return {dim3(0), 0};
  size_windows(call, format);
  call.scheduler.least_width = format.weight_bits == 4 && shape.most_width() == kNarrowColumns
                                   ? 8
                                   : shape.most_width() - 3 * call.scheduler.width_step;
  const int weight_bytes = shape.rows * kTileInputs * format.weight_bits / 8,
            own_bytes = shape.consumers() * kStagedBytes;
  const int room = device.max_shared_bytes - kHeaderBytes - own_bytes,
            window_bytes = call.windows * call.window_bytes;
  call.x_tile_bytes = shape.columns * kTileInputs * format.operand_bytes;
  call.stage_bytes = call.x_tile_bytes + weight_bytes;
  call.stages = std::min(std::clamp(kRingWeightBytes / weight_bytes, 4, kMaxStages),
                         (room - window_bytes) / call.stage_bytes);
  if (!holds_stages(format.is_chained, shape.most_width())) call.stages -= call.stages % shape.slices;
  const bool has_many_scales = call.windows && columns_of(call) > kNarrowColumns;
  call.head_start = std::min(call.stages, ceil_div(kHeadStartBytes >> has_many_scales, weight_bytes));
  call.first_lines = {call, first_tiles(call.scheduler), format.weight_bits, kFirstLines};
  call.consumer_warps = 4 * shape.consumers();
  call.full_arrivals =
      tile_copy_arrivals(device.has_tma) + tile_copy_arrivals(device.has_tma && !call.has_experts());
  call.empty_arrivals = call.consumer_warps / shape.slices * shape.sharers;
  const int chunks = shape.width() / kChunkWidth;
  call.slice_bytes = shape.slices > 1 ? kPartBytes * chunks : 0;
  call.parts_bytes =
      call.slice_bytes +
      (shape.splits > 1 ? kPartBytes * round_up(ceil_div(chunks, shape.slices), shape.splits) : 0);
  const int parts_bytes = shape.consumers() * call.parts_bytes;
  if (call.stages < 2 * shape.slices || parts_bytes > room) return {dim3(0), 0};
  call.consumers_offset =
      round_up<int>(std::max(parts_bytes, call.stages * call.stage_bytes + window_bytes), 128);
  const int cluster = shape.splits * shape.sharers;
  return kept_alone({dim3(clusters, cluster), (1 + shape.consumers()) * kWarpgroupThreads,
                     kHeaderBytes + call.consumers_offset + own_bytes, cluster},
                    device);
}

}  // namespace decodeops::gemv
