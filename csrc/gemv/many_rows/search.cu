// Chooses the tiles of a product with many rows, by trying every shape on a model of the time.
#include <algorithm>
#include <array>
#include <map>

#include "gemv/many_rows/plan.cuh"

namespace decodeops::gemv {
namespace {

constexpr int kLeastRows = 32, kLeastSplitKTiles = 8;
constexpr size_t kMostKnownShapes = 4096;

// How K is shared, which sets the order of a column's sums.
struct Parts {
  int slices, splits;
};

class Search {
 public:
  struct Choice {
    TileShape shape;
    float time = INFINITY;
  };

  Search(const TileCall& call, const FormatFacts& format, const DeviceFacts& device)
      : call_(call), format_(format), device_(device), k_tiles_(ceil_div(call.k, kTileInputs)) {}

  // With parts from `least` to `most`.
  template <class Visit>
  void for_each_shape(int columns, Parts least, Parts most, Visit visit) const {
    const auto visit_parts = [&](int tile_rows, int tile_columns, bool is_swapped) {
      TileShape shape = {tile_rows, tile_columns, least.slices, 1, 1, is_swapped};
      const int consumers = most_consumers(shape.most_width(), device_.has_wgmma);
      // Halves of a tile of weights must keep the gates with their ups.
      const bool may_share = least.splits == 1 && device_.has_tma && !call_.has_experts() &&
                             columns > tile_columns && tile_rows % (2 * kWarpRows) == 0 &&
                             call_.n % kWarpRows == 0;
      for (; shape.slices <= most.slices && shape.consumers() <= consumers; shape.slices *= 2) {
        for (shape.splits = least.splits; shape.splits <= most.splits; ++shape.splits) visit(shape);
        if (may_share) visit(TileShape{tile_rows, tile_columns, shape.slices, 1, 2, is_swapped});
      }
    };
    // Where memory sets the time, experts stream faster in smaller tiles.
    const bool streams = call_.has_experts() && format_.weight_bits == 8 && k_tiles_ > 2;
    const int most_rows = std::min((kMostConsumers - streams) * kWarpgroupRows, round_up(call_.n, kWarpRows));
    const int widest = device_.has_wgmma && format_.tiles != Tiles::narrow ? kWideColumns : kNarrowColumns;
    const int skipped = format_.tiles == Tiles::wide ? kNarrowColumns : 0;
    for (int width = skipped; width == skipped || width < std::min(widest, columns);) {
      width += width_step(width < kNarrowColumns ? kNarrowColumns : kWideColumns, call_.has_experts());
      for (int rows = std::min(kLeastRows, most_rows); rows <= most_rows; rows += kWarpRows)
        visit_parts(rows, width, false);
    }
    for (int height = 0; may_swap() && height < std::min(kMostSwappedColumns, columns);) {
      height += kWarpgroupRows;
      for (int rows = kLeastSwappedRows; rows <= kWideColumns; rows += kChunkWidth)
        visit_parts(rows, height, true);
    }
  }

  Choice cheapest(int columns, Parts least, Parts most) const {
    Choice best;
    for_each_shape(columns, least, most, [&](const TileShape& shape) {
      const float time = time_of(shape, columns);
      if (time < best.time && fits(shape)) best = {shape, time};
    });
    return best;
  }

  // In nanoseconds on an H200. The constants are fitted to timings of 11,000 shapes, on the layers of three
  // models.
  float time_of(const TileShape& shape, int columns) const {
    const float tile_sets = column_tiles(shape.columns * shape.sharers, columns);
    const int64_t tiles = static_cast<int64_t>(tile_sets) * ceil_div(call_.n, shape.rows);
    const Waves waves = plan_waves(call_, shape, tiles, device_);
    if (waves.clusters == 0) return INFINITY;
    const int64_t at_once = device_.clusters[shape.splits * shape.sharers];
    const int64_t whole_turns = ceil_div(waves.whole_tiles, at_once * shape.splits),
                  split_turns = ceil_div(tiles - waves.whole_tiles, at_once);

    const int row_bytes = kTileInputs * format_.weight_bits / 8;
    const float stage_bytes = shape.rows * row_bytes + shape.columns * kTileInputs * format_.operand_bytes;
    const float scaling = !call_.has(kXGroupScales)  ? 0
                          : !shape.is_swapped        ? 0.61f
                          : kScaleBlock % shape.rows ? 0.44f
                                                     : 0.15f;
    const float consumer = format_.cost.fixed + (format_.cost.by_column + scaling) * shape.width();
    const float arithmetic =
        std::max(88 + 0.5f * shape.width() + consumer, 72 + shape.consumers() * consumer) / shape.slices;
    const float k_tile = overlapped(arithmetic, std::max(stage_bytes / 150, 68.0f), 0.17f);
    const float one_block =
        (whole_turns * k_tiles_ + split_turns * ceil_div(k_tiles_, shape.splits)) * k_tile;

    const float matrix_bytes = 1.0f * call_.n * k_tiles_ * row_bytes;
    const float traffic = matrix_bytes * (matrices(columns) / 5000 + (tile_sets - matrices(columns)) / 17000);

    const float sums = shape.rows * shape.columns;
    const float starts =
        2500.0f * ceil_div(waves.clusters, at_once) + 60 * (shape.sharers - 1) + 26 * (shape.slices - 1);
    const float epilogues = (whole_turns + split_turns) * (1100 + 0.038f * sums);
    const float fix_up = 550 + 25 * shape.splits + 0.1f * (sums - sums / shape.splits);
    return overlapped(one_block, traffic, 0.27f) + starts + epilogues + split_turns * fix_up;
  }

  bool fits(const TileShape& shape) const {
    TileCall call = call_;
    return lay_out(call, format_, shape, device_).threads > 0;
  }

 private:
  static float overlapped(float a, float b, float exposed) {
    return std::max(a, b) + exposed * std::min(a, b);
  }

  // SwappedBlockScales needs the ups to start where a tile's could.
  bool may_swap() const {
    return format_.can_swap && !call_.has_experts() && !call_.batch_invariant && call_.has(kVectorOutputs) &&
           (!call_.stack_shift || call_.stack_rows % (kScaleBlock / 2) == 0);
  }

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
Parts invariant_parts(TileCall call, const FormatFacts& format, const DeviceFacts& device) {
  constexpr int kPrefillRows = 512;
  call.m = kPrefillRows;
  const Search search(call, format, device);
  Parts best = {1, 1};
  float least = INFINITY;
  for (Parts parts = best; parts.slices <= kMostConsumers; parts.slices *= 2) {
    for (parts.splits = 1; parts.splits <= kMaxClusterSize; ++parts.splits) {
      const float decoding = search.cheapest(1, parts, parts).time;
      const float score = decoding * decoding * search.cheapest(kPrefillRows, parts, parts).time;
      if (score < least) best = parts, least = score;
    }
  }
  return best;
}

TileShape expert_tiles(const Search& search, const TileCall& call, const DeviceFacts& device) {
  TileShape shape = search.cheapest(columns_of(call), {1, 1}, {1, 1}).shape;
  // Each tile has a width of its own. So room for more columns costs nothing, and serves uneven routing.
  const TileShape roomy = {shape.rows, shape.most_width()};
  if (shape.columns < kNarrowColumns && search.fits(roomy)) shape = roomy;
  // Only the sort kernel knows the last wave. Clusters of two let it split that one, and leave no SM out.
  const TileShape paired = {shape.rows, shape.columns, 1, 2};
  const bool may_split = !call.batch_invariant && call.k >= kLeastSplitKTiles * kTileInputs &&
                         2 * device.clusters[2] == device.multiprocessors;
  return may_split && search.fits(paired) ? paired : shape;
}

TileShape search_tiles(const TileCall& call, const FormatFacts& format, const DeviceFacts& device) {
  const Search search(call, format, device);
  if (call.has_experts()) return expert_tiles(search, call, device);
  const Parts least = call.batch_invariant ? invariant_parts(call, format, device) : Parts{1, 1};
  const Parts most = call.batch_invariant ? least : Parts{kMostConsumers, kMaxClusterSize};
  return search.cheapest(columns_of(call), least, most).shape;
}

}  // namespace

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
                          call.stack_shift,
                          int{call.batch_invariant},
                          static_cast<int>(call.features),
                          call.group.value,
                          call.scales.entry_shift,
                          alignment(call.scales),
                          alignment(call.zeros),
                          format.weight_bits,
                          format.operand_bytes,
                          static_cast<int>(format.scales),
                          static_cast<int>(format.tiles),
                          int{format.is_chained},
                          int{format.can_swap},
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
