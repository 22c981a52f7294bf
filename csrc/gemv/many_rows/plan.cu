#include "gemv/many_rows/plan.cuh"

#include <algorithm>

#include "gemv/many_rows/scales.cuh"
#include "gemv/places.cuh"

namespace decodeops::gemv {
namespace {

constexpr int kRingWeightBytes = 56 * 1024;  // More in flight only makes x wait longer
constexpr int kHeadStartRows = 256;

// Returns the clusters of the grid.
int schedule(TileCall& call, const TileShape& shape, const DeviceFacts& device) {
  Scheduler& scheduler = call.scheduler;
  scheduler.tile_rows = shape.rows, scheduler.tile_columns = shape.columns;
  scheduler.part_rows = shape.rows >> scheduler.is_stacked,
  scheduler.stack_rows = call.n >> scheduler.is_stacked;
  scheduler.column_tiles = Divisor(ceil_div(scheduler.columns, shape.columns));
  scheduler.column_step = call.pairs ? shape.columns
                                     : round_up(ceil_div(scheduler.columns, scheduler.column_tiles.value),
                                                1 << call.columns_per_row_log2);
  scheduler.row_tiles = Divisor(ceil_div(call.n, shape.rows));
  scheduler.k_tiles = ceil_div(call.k, kTileInputs);
  scheduler.splits = shape.splits, scheduler.split_k_tiles = ceil_div(scheduler.k_tiles, shape.splits);
  if (call.pairs) return device.multiprocessors;

  const int tiles = call.batches * scheduler.row_tiles.value * scheduler.column_tiles.value;
  const int clusters = device.clusters[scheduler.splits], rest = tiles % (clusters * scheduler.splits);
  scheduler.tiles = scheduler.whole_tiles = tiles;
  if (scheduler.splits == 1) return std::min(tiles, clusters);
  // The splits set the order of the sums, so under batch_invariant all tiles have them.
  scheduler.whole_tiles = call.batch_invariant ? 0 : tiles - rest;
  return call.batch_invariant ? tiles : std::min(tiles, clusters);
}

void size_windows(TileCall& call, const TileFacts& format) {
  call.windows = 0, call.window_k_tiles = call.scheduler.k_tiles;
  if (format.scales == TileFacts::Scales::groups) {
    const int group = call.sides.group.value,
              entries = GroupScales::kEntryBytes / call.sides.scales.entry_bytes;
    const int whole_groups = entries - (kTileInputs % group != 0);  // A window may start within one
    call.windows = 2, call.window_k_tiles = whole_groups * group / kTileInputs;
    call.window_bytes = (call.sides.zeros.data ? 2 : 1) * call.scheduler.tile_rows * GroupScales::kPitch;
  } else if (format.scales == TileFacts::Scales::blocks && !call.scales_rows) {
    call.windows = kMaxWindows, call.window_k_tiles = BlockScales::kWindowKTiles;
    call.window_bytes = call.window_k_tiles * BlockScales::line_bytes(call.scheduler.tile_columns);
  }
}

// Tries every shape on a model of an H200's time, in nanoseconds. Its constants are fitted to timings of all
// shapes on the layers of several models, where its choice is within 2% of the best on average.
class Search {
 public:
  struct Choice {
    TileShape shape;
    float time = INFINITY;
  };

  Search(const TileCall& call, const TileFacts& format, const DeviceFacts& device)
      : call_(call), format_(format), device_(device), k_tiles_(ceil_div(call.k, kTileInputs)) {}

  Choice cheapest(int columns, int fewest_splits, int most_splits) const {
    const int most_rows = std::min(kMaxConsumers * kWarpgroupRows, round_up(call_.n, kWarpRows));
    Choice best;
    for (size_t i = 0; i < std::size(kTileWidths); ++i) {
      if (!(format_.widths >> i & 1)) continue;
      for (int rows = std::min(kWarpgroupRows, most_rows); rows <= most_rows; rows += kWarpRows) {
        for (int splits = fewest_splits; splits <= most_splits; ++splits) {
          const TileShape shape = {rows, kTileWidths[i], splits};
          const float time = time_of(shape, columns);
          if (time < best.time && fits(shape)) best = {shape, time};
        }
      }
      if (kTileWidths[i] >= columns) break;
    }
    return best;
  }

 private:
  bool fits(const TileShape& shape) const {
    TileCall call = call_;
    return lay_out(call, format_, shape, device_).threads > 0;
  }

  // With experts this is a guess: each one in use has half a tile of padding, on average.
  float column_tiles(int width, int columns) const {
    if (!call_.pairs) return 1.0f * call_.batches * ceil_div(columns, width);
    return std::max(matrices(columns), matrices(columns) / 2 + 1.0f * columns / width);
  }

  float matrices(int columns) const { return call_.pairs ? std::min(call_.batches, columns) : call_.batches; }

  float time_of(const TileShape& shape, int columns) const {
    const int clusters = device_.clusters[shape.splits], blocks = clusters * shape.splits;
    const int split_k_tiles = ceil_div(k_tiles_, shape.splits);
    if (clusters == 0 || split_k_tiles * (shape.splits - 1) >= k_tiles_) return INFINITY;
    const float tile_sets = column_tiles(shape.columns, columns);
    const int64_t tiles = static_cast<int64_t>(tile_sets) * ceil_div(call_.n, shape.rows);
    int64_t whole_turns = ceil_div<int64_t>(tiles, blocks), split_turns = 0;
    if (shape.splits > 1 && call_.batch_invariant) {
      whole_turns = 0, split_turns = ceil_div<int64_t>(tiles, clusters);
    } else if (shape.splits > 1) {
      if (tiles - --whole_turns * blocks > clusters) return INFINITY;
      split_turns = 1;
    }

    const int row_bytes = kTileInputs * format_.weight_bits / 8;
    const float x_bytes = shape.columns * kTileInputs * format_.operand_bytes;
    const float consumer = format_.cost.fixed + format_.cost.by_column * shape.columns;
    const float arithmetic = 120 + 0.47f * shape.columns + ceil_div(shape.rows, kWarpgroupRows) * consumer;
    const float k_tile = std::max(arithmetic, (shape.rows * row_bytes + x_bytes) / 91);
    const float one_block = (whole_turns * k_tiles_ + split_turns * split_k_tiles) * k_tile;

    const float matrix_bytes = 1.0f * call_.n * k_tiles_ * row_bytes;
    const float from_memory = matrices(columns) * matrix_bytes;
    const float from_l2 = tile_sets * matrix_bytes + x_bytes * tiles * k_tiles_;
    const float traffic = std::max(from_memory / 5000 + (from_l2 - from_memory) / 16000, from_l2 / 9600);

    // A block ends after a split tile, so each further one pays for a start.
    const float starts = 2500.0f * std::max<int64_t>(1, split_turns);
    const float epilogues = (whole_turns + split_turns) * (630 + 12.0f * shape.columns);
    const float fix_ups = split_turns * (490 + 0.12f * shape.rows * shape.columns);
    return std::max(one_block, traffic) + 0.28f * std::min(one_block, traffic) + starts + epilogues + fix_ups;
  }

  const TileCall& call_;
  const TileFacts& format_;
  const DeviceFacts& device_;
  const int k_tiles_;
};

// They cannot depend on the rows of x, so they are a compromise between decoding and prefill.
int invariant_splits(const Search& search) {
  int best = 1;
  float least = INFINITY;
  for (int splits = 1; splits <= kMaxClusterSize; ++splits) {
    const float decoding = search.cheapest(1, splits, splits).time;
    const float score = decoding * decoding * search.cheapest(512, splits, splits).time;
    if (score < least) best = splits, least = score;
  }
  return best;
}

}  // namespace

LaunchShape lay_out(TileCall& call, const TileFacts& format, const TileShape& shape,
                    const DeviceFacts& device) {
  const int clusters = schedule(call, shape, device), splits = call.scheduler.splits;
  size_windows(call, format);
  const int weight_bytes = shape.rows * kTileInputs * format.weight_bits / 8;
  const int room = device.max_shared_bytes - kBarrierBytes, window_bytes = call.windows * call.window_bytes;
  call.stage_bytes = weight_bytes + shape.columns * kTileInputs * format.operand_bytes;
  call.stages = std::min(std::clamp(kRingWeightBytes / weight_bytes, 4, kMaxStages),
                         (room - window_bytes) / call.stage_bytes);
  call.head_start = std::min(call.stages, ceil_div(kHeadStartRows, shape.rows));
  const int inbox_bytes =
      splits > 1 ? round_up(shape.rows, kWarpRows * splits) * shape.columns * sizeof(float) : 0;
  if (call.stages < 2 || inbox_bytes > room) return {dim3(0), 0};
  const int threads = (1 + ceil_div(shape.rows, kWarpgroupRows)) * kWarpgroupThreads;
  const int shared_bytes =
      kBarrierBytes + std::max(inbox_bytes, call.stages * call.stage_bytes + window_bytes);
  return kept_alone({dim3(clusters, splits), threads, shared_bytes, splits}, device);
}

TileShape choose_tiles(const TileCall& call, const TileFacts& format, const DeviceFacts& device) {
  const Search search(call, format, device);
  const int splits = call.batch_invariant ? invariant_splits(search) : 1;
  const bool is_free = !call.batch_invariant && !call.pairs;
  return search.cheapest(call.scheduler.columns, splits, is_free ? kMaxClusterSize : splits).shape;
}

}  // namespace decodeops::gemv
