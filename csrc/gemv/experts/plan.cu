// Chooses the expert kernels' shapes. Only sizes are known here: the ids stay on the device.
#include <algorithm>

#include "gemv/experts/dispatch.cuh"
#include "gemv/places.cuh"
#include "gemv/stream.cuh"

namespace decodeops::gemv {
namespace {

int warps_of(const RoutedCall& call) { return call.teams * call.members.value; }

// Returns the bytes of one.
int size_window(RoutedCall& call, const UnitFacts& unit, int chunks) {
  call.sides.size_windows(chunks * unit.inputs);
  return call.window_bytes = call.sides.window_bytes(unit.scale_rows);
}

// Up to the sums. A band reads the scales of 8 columns of x, however many exist.
void lay_out_operands(RoutedCall& call, const UnitFacts& unit, int stages, int x_chunks, int windows) {
  call.x_offset = warps_of(call) * stages * kUnitBytes;
  call.x_scales_offset = call.x_offset + x_chunks * 2 * unit.inputs;
  call.scales_offset = call.x_scales_offset + round_up(x_chunks + 8, 4) * sizeof(float);
  call.sums_offset = call.scales_offset + windows * call.window_bytes;
}

// Blocks are small, since the GPU then deals them out evenly and reads memory nearly in order.
class Planner {
  static constexpr int kWarpsPerMultiprocessor = 16;
  static constexpr int kHalfBlockWarps = kMaxExpertWarps / 2;
  static constexpr int kWarpXBytes = 4096;  // What a warp's share of shared memory has room for
  static constexpr int kMostWindowBytes = 1536;

 public:
  Planner(ExpertCall& call, const UnitFacts& unit, const DeviceFacts& device)
      : call_(call),
        unit_(unit),
        device_(device),
        tiles_(ceil_div(call.outputs, kUnitRows)),
        columns_(std::min(call.m, 8 * unit.bands)),
        likely_columns_(std::min(columns_, 2 * call.pairs / call.batches + 2)),
        experts_(std::min(call.batches, call.pairs)) {}

  LaunchShape plan() {
    choose_splits();
    choose_teams();
    choose_panels();
    size_windows();
    const int shared_bytes = lay_out();
    const dim3 grid(ceil_div(tiles_, call_.teams * call_.team_tiles), call_.expert_rows + 1,
                    ceil_div(call_.pairs, kPairsAtOnce));
    return {grid, warps_of(call_) * kWarpSize, shared_bytes};
  }

 private:
  int chunk_bytes() const { return 2 * unit_.inputs; }
  int members(int splits) const { return splits * (1 + call_.gated); }

  // Whether a block has a place for every member of a team, and a turn of every column.
  bool holds(int warps, int splits) const {
    return members(splits) <= warps && columns_ * splits * chunk_bytes() <= warps * kWarpXBytes;
  }

  bool likely_x_fits_half_block() const {
    return int64_t{likely_columns_} * call_.chunks * chunk_bytes() <= kHalfBlockWarps * kWarpXBytes;
  }

  // Enough to pay for a block's start. A full block needs fewer, if it fetches no scales and few columns.
  int least_warp_units() const {
    return !likely_x_fits_half_block() && !unit_.has_scales && likely_columns_ <= 16 ? 8 : 12;
  }

  // Members share a long K, and a short one too if there are too few tiles to keep memory busy.
  void choose_splits() {
    const auto pays = [&](int splits) {
      const bool is_starved =
          int64_t{experts_} * tiles_ * members(splits) <= kMaxExpertWarps * device_.multiprocessors;
      return call_.chunks >= splits * (is_starved ? 2 : least_warp_units()) &&
             holds(kMaxExpertWarps, splits) && size_window(call_, unit_, splits) <= kMostWindowBytes;
    };
    while (!call_.batch_invariant && pays(2 * call_.splits)) call_.splits *= 2;
    call_.split_chunks = round_up(call_.chunks, call_.splits);
    call_.members = Divisor(members(call_.splits));
  }

  void choose_teams() {
    const bool halves = holds(kHalfBlockWarps, call_.splits) && likely_x_fits_half_block();
    block_warps_ = halves ? kHalfBlockWarps : kMaxExpertWarps;
    call_.teams = std::min(
        {block_warps_ / call_.members.value, tiles_, ceil_div(experts_ * tiles_, device_.multiprocessors)});
  }

  void choose_panels() {
    const int turns = call_.split_chunks / call_.splits, rounds = ceil_div(tiles_, call_.teams);
    const int blocks_at_once = device_.multiprocessors * kWarpsPerMultiprocessor / block_warps_;
    const int most =
        std::min(ceil_div(least_warp_units(), turns), ceil_div(experts_ * rounds, blocks_at_once));
    call_.team_tiles = ceil_div(rounds, ceil_div(rounds, most));
    call_.warp_units = call_.team_tiles * turns;
    call_.early_blocks = call_.constant_weights ? blocks_at_once : 0;
  }

  void size_windows() {
    const int turns = call_.split_chunks / call_.splits;
    int window_turns = turns;
    while (size_window(call_, unit_, window_turns * call_.splits) > kMostWindowBytes && window_turns > 1)
      window_turns = ceil_div(window_turns, 2);
    call_.window_chunks = window_turns * call_.splits;
    call_.has_short_windows = (turns - 1) % window_turns + 1 < unit_.stages;
  }

  // Returns the size of it all. x gets what the rest leaves of a block's share of a multiprocessor.
  int lay_out() {
    const auto place = [&](int x_chunks) {
      lay_out_operands(call_, unit_, unit_.stages, call_.x_chunks = x_chunks, 2 * warps_of(call_));
      call_.list_offset = call_.sums_offset + warps_of(call_) * kWarpSize * sizeof(float4);
      return call_.list_offset +
             static_cast<int>(sizeof(unsigned) + std::min(call_.pairs, kPairsAtOnce) * sizeof(int16_t));
    };
    const int rest = place(0) + 16;
    const auto chunks_within = [&](int bytes) {
      return (bytes - rest) / (chunk_bytes() + static_cast<int>(sizeof(float)));
    };
    const int share = (device_.max_shared_bytes + 1024) * block_warps_ / kWarpsPerMultiprocessor - 1024;
    const int room = std::clamp(block_warps_ * kWarpXBytes / chunk_bytes(), chunks_within(share),
                                chunks_within(device_.max_shared_bytes));
    call_.pass_columns = std::min(columns_, room / call_.splits);
    return place(std::min(room, columns_ * call_.split_chunks));
  }

  ExpertCall& call_;
  const UnitFacts& unit_;
  const DeviceFacts& device_;
  const int tiles_;           // Of an expert's outputs
  const int columns_;         // The most that a pass should take
  const int likely_columns_;  // Of an expert that is well above average
  const int experts_;         // The most that can be in use
  int block_warps_ = 0;
};

}  // namespace

RoutedCall routed_call(const Problem& problem, const Routing& routing, const Weights& weights,
                       int unit_inputs) {
  RoutedCall call = {};
  static_cast<Problem&>(call) = problem;
  call.routing = routing;
  call.sides = side_arrays(problem, weights);
  call.chunks = ceil_div(call.k, unit_inputs);
  call.row_bytes = call.k / 8 * (8 * kUnitRowBytes / unit_inputs);
  call.outputs = call.gated ? call.n / 2 : call.n;
  return call;
}

LaunchShape plan_experts(ExpertCall& call, const UnitFacts& unit, const DeviceFacts& device) {
  call.top_k = Divisor(call.routing.top_k);
  call.pairs = call.m * call.routing.top_k;
  call.has_factors = call.alpha.data || call.routing.input_scales.data;
  call.has_row_per_pair = 2 * call.pairs <= call.batches;
  call.expert_rows = call.has_row_per_pair ? call.pairs : call.batches;
  return Planner(call, unit, device).plan();
}

// One block to a multiprocessor if that takes all the tiles, with as many warps as have work.
std::optional<LaunchShape> plan_lone_token(LoneCall& call, const UnitFacts& unit, const DeviceFacts& device) {
  // About what memory delivers to a multiprocessor from the next kernel's release to its first load. Any
  // sooner, and it would fill its rings early and leave memory idle between the two.
  constexpr int kReleaseBytes = 168 * 1024;
  const bool combines = call.routing.weights.data;
  const int columns = combines ? call.routing.top_k : 1, rows = combines ? 1 : call.routing.top_k;
  const int parts = call.gated ? 2 : columns, tiles = ceil_div(call.outputs, kUnitRows);
  if (parts > unit.lone_warps || (combines && call.gated)) return {};

  call.teams = std::min({unit.lone_warps / parts, tiles, ceil_div(rows * tiles, device.multiprocessors)});
  while (call.teams * parts * 2 * call.splits <= unit.lone_warps && call.chunks >= 4 * call.splits)
    call.splits *= 2, ++call.splits_log2;
  call.members = Divisor(parts * call.splits);
  call.split_chunks = round_up(call.chunks, call.splits);
  call.warp_units = call.split_chunks / call.splits;
  call.release_chunk = call.split_chunks - kReleaseBytes / kUnitBytes / (call.teams * parts);

  if (int64_t{columns} * call.k > device.max_shared_bytes) return {};
  size_window(call, unit, call.split_chunks);
  lay_out_operands(call, unit, kLoneStages, columns * call.split_chunks, call.teams * parts);
  const int shared_bytes = call.sums_offset + warps_of(call) * kUnitRows * sizeof(float);
  if (shared_bytes > device.max_shared_bytes) return {};
  const LaunchShape shape = {dim3(ceil_div(tiles, call.teams), rows), warps_of(call) * kWarpSize,
                             shared_bytes};
  // A layer's second product must fit beside the first, which is kept alone for both.
  return call.constant_weights ? shape : kept_alone(shape, device);
}

}  // namespace decodeops::gemv
