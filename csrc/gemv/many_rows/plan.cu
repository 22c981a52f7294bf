#include "gemv/many_rows/plan.cuh"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>

namespace decodeops::gemv {
namespace {

constexpr int kRingWeightBytes = 96 * 1024;  // More in flight only makes x wait longer
constexpr int kHeadStartBytes = 32 * 1024;
constexpr int kGroupWindowBytes = 32, kLeastGroupKTiles = 8;
constexpr int kMostExactKTiles = 512;  // Whose int8 products cannot overflow
constexpr size_t kMostKnownShapes = 4096;

int columns_of(const Call& call) { return call.has_experts() ? call.pairs() : call.m << call.terms_log2; }
int most_columns(const TileShape& shape) {
  return shape.columns <= kNarrowColumns ? kNarrowColumns : kWideColumns;
}

// Returns the clusters of the grid.
int schedule(TileCall& call, const TileShape& shape, const DeviceFacts& device) {
  Scheduler& scheduler = call.scheduler;
  scheduler.rows = call.n, scheduler.columns = columns_of(call);
  scheduler.tile_rows = shape.rows, scheduler.tile_columns = shape.columns,
  scheduler.width_step = most_columns(shape) / kWidths;
  scheduler.column_tiles = Divisor(ceil_div(scheduler.columns, shape.columns));
  // Halves of a tile of x must keep the swizzle's 8 rows.
  scheduler.column_step = round_up(ceil_div(scheduler.columns, scheduler.column_tiles.value),
                                   shape.x_sharers > 1 ? 16 : 1 << call.terms_log2);
  scheduler.row_tiles = Divisor(ceil_div(call.n, shape.rows * shape.x_sharers));
  scheduler.k_tiles = ceil_div(call.k, kTileInputs), scheduler.x_sharers = shape.x_sharers;
  scheduler.splits = shape.splits, scheduler.split_k_tiles = ceil_div(scheduler.k_tiles, shape.splits);
  if (call.has_experts()) return device.multiprocessors;

  const int tiles = call.batches * scheduler.row_tiles.value * scheduler.column_tiles.value;
  const int clusters = device.clusters[shape.splits * shape.x_sharers];
  scheduler.tiles = scheduler.whole_tiles = tiles;
  if (shape.splits == 1) return std::min(tiles, clusters);
  // The splits set the order of the sums, so under batch_invariant all tiles have them.
  scheduler.whole_tiles = call.batch_invariant ? 0 : tiles - tiles % (clusters * shape.splits);
  return call.batch_invariant ? tiles : std::min(tiles, clusters);
}

void size_windows(TileCall& call, const FormatFacts& format) {
  const Scheduler& scheduler = call.scheduler;
  int k_tiles = format.scales == ScaleKind::blocks ? kBlockWindowKTiles : kMostExactKTiles;
  if (format.scales == ScaleKind::groups)
    k_tiles = static_cast<int>(std::clamp<int64_t>(
        int64_t{kGroupWindowBytes >> call.scales.entry_shift} * call.group.value / kTileInputs,
        call.scheduler.tile_columns <= kNarrowColumns && call.scales.entry_shift == 0 ? kLeastGroupKTiles : 1,
        k_tiles));
  call.window_k_tiles = k_tiles = std::min(k_tiles, scheduler.k_tiles);
  const int step =
      std::gcd(k_tiles < scheduler.k_tiles ? k_tiles : 0, scheduler.splits > 1 ? scheduler.split_k_tiles : 0);
  call.window_bytes =
      size_window(call, format.scales, scheduler.tile_rows, scheduler.tile_columns, k_tiles, step);
  call.windows = call.window_bytes ? std::clamp(12 / k_tiles + 1, 2, kMaxWindows) : 0;
  if (format.scales == ScaleKind::blocks && !call.windows) call.window_k_tiles = scheduler.k_tiles;
}

// Tries every shape on a model of an H200's time, in nanoseconds. Its constants are fitted to timings of all
// shapes on the layers of several models.
class Search {
 public:
  struct Choice {
    TileShape shape;
    float time = INFINITY;
  };

  Search(const TileCall& call, const FormatFacts& format, const DeviceFacts& device)
      : call_(call), format_(format), device_(device), k_tiles_(ceil_div(call.k, kTileInputs)) {}

  Choice cheapest(int columns, int fewest_splits, int most_splits) const {
    const bool has_wide = device_.has_wgmma && !format_.is_rare;
    Choice best;
    for (TileShape shape = {0, kNarrowColumns / kWidths};
         shape.columns <= (has_wide ? kWideColumns : kNarrowColumns);
         shape.columns += (shape.columns < kNarrowColumns ? kNarrowColumns : kWideColumns) / kWidths) {
      const int most_rows = std::min(most_consumers(most_columns(shape), device_.has_wgmma) * kWarpgroupRows,
                                     round_up(call_.n, kWarpRows));
      for (shape.rows = std::min(kWarpgroupRows, most_rows); shape.rows <= most_rows;
           shape.rows += kWarpRows) {
        for (shape.splits = fewest_splits; shape.splits <= most_splits; ++shape.splits) {
          const bool may_share = shape.splits == 1 && shape.columns >= kLeastSharedColumns &&
                                 device_.has_tma && !call_.has_experts();
          for (shape.x_sharers = 1; shape.x_sharers <= 1 + may_share; ++shape.x_sharers) {
            const float time = time_of(shape, columns);
            if (time < best.time && fits(shape)) best = {shape, time};
          }
        }
      }
      if (shape.columns >= columns) break;
    }
    return best;
  }

  float time_of(const TileShape& shape, int columns) const {
    const int cluster = shape.splits * shape.x_sharers, clusters = device_.clusters[cluster],
              blocks = clusters * cluster;
    const int split_k_tiles = ceil_div(k_tiles_, shape.splits);
    if (clusters == 0 || split_k_tiles * (shape.splits - 1) >= k_tiles_) return INFINITY;
    const float tile_sets = column_tiles(shape.columns, columns);
    const int64_t tiles =
        static_cast<int64_t>(tile_sets) * round_up(ceil_div(call_.n, shape.rows), shape.x_sharers);
    int64_t whole_turns = ceil_div<int64_t>(tiles, blocks), split_turns = 0;
    if (shape.splits > 1 && call_.batch_invariant) {
      whole_turns = 0, split_turns = ceil_div<int64_t>(tiles, clusters);
    } else if (shape.splits > 1) {
      if (tiles - --whole_turns * blocks > clusters) return INFINITY;
      split_turns = 1;
    }

    const int row_bytes = kTileInputs * format_.weight_bits / 8;
    const float x_bytes = shape.columns * kTileInputs * format_.operand_bytes;
    const float consumer =
        format_.cost.fixed + (format_.cost.by_column + 0.4f * call_.has(kXGroupScales)) * shape.columns;
    const float arithmetic = 150 + 0.55f * shape.columns + ceil_div(shape.rows, kWarpgroupRows) * consumer;
    const float k_tile = std::max(arithmetic, (shape.rows * row_bytes + x_bytes) / 80);
    const float one_block = (whole_turns * k_tiles_ + split_turns * split_k_tiles) * k_tile;

    const float matrix_bytes = 1.0f * call_.n * k_tiles_ * row_bytes;
    const float from_memory = matrices(columns) * matrix_bytes;
    const float from_l2 = tile_sets * matrix_bytes + x_bytes * tiles * k_tiles_ / shape.x_sharers;
    const float traffic = std::max(from_memory / 5000 + (from_l2 - from_memory) / 15000, from_l2 / 9300);

    // A block ends after a split tile, so each further one pays for a start.
    const float starts = 2500.0f * std::max<int64_t>(1, split_turns) + 1400 * (shape.x_sharers - 1);
    const float epilogues = (whole_turns + split_turns) * (820 + 11.0f * shape.columns);
    const float fix_ups = split_turns * (110 + 100 * shape.splits + 0.15f * shape.rows * shape.columns);
    return std::max(one_block, traffic) + 0.34f * std::min(one_block, traffic) + starts + epilogues + fix_ups;
  }

  bool fits(const TileShape& shape) const {
    TileCall call = call_;
    return lay_out(call, format_, shape, device_).threads > 0;
  }

 private:
  // With experts this is a guess: each one in use has half a tile of padding, on average.
  float column_tiles(int width, int columns) const {
    if (!call_.has_experts()) return 1.0f * call_.batches * ceil_div(columns, width);
    return std::max(matrices(columns), matrices(columns) / 2 + 1.0f * columns / width);
  }

  float matrices(int columns) const {
    return call_.has_experts() ? std::min(call_.batches, columns) : call_.batches;
  }

  const TileCall& call_;
  const FormatFacts& format_;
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

TileShape search_tiles(const TileCall& call, const FormatFacts& format, const DeviceFacts& device) {
  const Search search(call, format, device);
  const int splits = call.batch_invariant && !call.has_experts() ? invariant_splits(search) : 1;
  const bool is_free = !call.batch_invariant && !call.has_experts();
  TileShape shape = search.cheapest(columns_of(call), splits, is_free ? kMaxClusterSize : splits).shape;
  // Each tile of an expert has a width of its own. So room for more columns costs nothing, and serves uneven
  // routing.
  const TileShape roomy = {shape.rows, most_columns(shape)};
  return call.has_experts() && shape.columns < kNarrowColumns && search.fits(roomy) ? roomy : shape;
}

}  // namespace

LaunchShape lay_out(TileCall& call, const FormatFacts& format, const TileShape& shape,
                    const DeviceFacts& device) {
  const int clusters = schedule(call, shape, device), consumers = ceil_div(shape.rows, kWarpgroupRows);
  size_windows(call, format);
  const int weight_bytes = shape.rows * kTileInputs * format.weight_bits / 8,
            own_bytes = consumers * sizeof(ConsumerShared);
  const int room = device.max_shared_bytes - kHeaderBytes - own_bytes,
            window_bytes = call.windows * call.window_bytes;
  call.x_tile_bytes = shape.columns * kTileInputs * format.operand_bytes;
  call.stage_bytes = call.x_tile_bytes + weight_bytes;
  call.stages =
      std::min(std::clamp(kRingWeightBytes / (format.weight_bits == 4 ? 2 : 1) / weight_bytes, 4, kMaxStages),
               (room - window_bytes) / call.stage_bytes);
  call.head_start = std::min(call.stages, ceil_div(kHeadStartBytes, weight_bytes));
  // A split tile's sums take the place of the stages.
  const int split_bytes = shape.splits > 1 ? consumers * shape.columns * kStagedColumnBytes : 0;
  if (call.stages < 2 || split_bytes > room) return {dim3(0), 0};
  call.consumers_offset = round_up<int>(std::max(split_bytes, call.stages * call.stage_bytes + window_bytes),
                                        alignof(ConsumerShared));
  const int cluster = shape.splits * shape.x_sharers;
  return kept_alone({dim3(clusters, cluster), (1 + consumers) * kWarpgroupThreads,
                     kHeaderBytes + call.consumers_offset + own_bytes, cluster},
                    device);
}

// The search takes longer than a launch, so its answers are kept under everything that it reads.
TileShape choose_tiles(const TileCall& call, const FormatFacts& format, const DeviceFacts& device) {
  const auto alignment = [](const SideArray& array) {
    return static_cast<int>(
        (reinterpret_cast<uintptr_t>(array.data) | array.matrix_stride | array.row_stride) % 16);
  };
  const std::array key = {call.n,
                          call.k,
                          columns_of(call),
                          call.batches,
                          call.terms_log2,
                          int{call.batch_invariant},
                          static_cast<int>(call.features),
                          call.group.value,
                          call.scales.entry_shift,
                          alignment(call.scales),
                          alignment(call.zeros),
                          format.weight_bits,
                          format.operand_bytes,
                          static_cast<int>(format.scales),
                          int{format.is_rare},
                          static_cast<int>(format.cost.fixed),
                          static_cast<int>(100 * format.cost.by_column),
                          device.multiprocessors,
                          device.max_shared_bytes,
                          int{device.has_wgmma},
                          int{device.has_tma}};
  std::array<int, kMaxClusterSize + 1> clusters;
  std::copy(std::begin(device.clusters), std::end(device.clusters), clusters.begin());
  const auto full_key = std::pair(key, clusters);
  thread_local std::map<std::remove_const_t<decltype(full_key)>, TileShape> known;
  if (known.size() >= kMostKnownShapes) known.clear();
  const auto [entry, is_new] = known.try_emplace(full_key);
  if (is_new) entry->second = search_tiles(call, format, device);
  return entry->second;
}

}  // namespace decodeops::gemv
