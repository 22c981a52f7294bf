#include "gemv/few_rows/plan.cuh"

#include <algorithm>

namespace decodeops::gemv {
namespace {

constexpr int kMostStreamingWarps = 24, kMostMemberBits = 4;
constexpr int kUsualWarps = 16;  // That stream, if the tile's rows leave the choice
// An expert layer's two products share the multiprocessors, so that memory stays busy from one into the
// other.
constexpr int kMostExpertTeams = 12;
constexpr int kFirstLines = 256;

void form_teams(FewRowsCall& call, int warps) {
  call.teams = Divisor(ceil_div(call.tile_rows, kWarpRows));
  const auto group_warps = [&] { return call.teams.value << call.member_bits; };
  for (call.member_bits = 0; call.member_bits < kMostMemberBits; ++call.member_bits) {
    // A warp's start is worth as much as a slab, so it gets more than two if there are enough warps already.
    const int doubled = 2 * call.groups * group_warps();
    const bool has_room = doubled <= warps && (doubled > 12 ? 5 : 1) << call.member_bits < call.row_slabs;
    if (!has_room && group_warps() >= call.columns) break;
  }
  call.members = 1 << call.member_bits, call.turn_bytes = call.members * kSlabRowBytes;
  call.streaming_warps = call.groups * group_warps();
  call.x_sharers = group_warps() / call.columns;
}

// Returns their number.
int place_epilogue_warps(FewRowsCall& call) {
  call.tile_quads = Divisor(call.tile_rows / 4);
  const int row_threads = call.tile_quads.value << call.group_bits,
            out_rows = call.columns >> call.terms_log2;
  const int most_at_once = std::min(kMostFewRowsWarps - call.streaming_warps, 8) * kWarpSize / row_threads;
  call.out_row_step = ceil_div(out_rows, ceil_div(out_rows, most_at_once));
  return ceil_div(call.out_row_step * row_threads, kWarpSize);
}

// Returns the bytes of it all.
int64_t place_groups(FewRowsCall& call, const FormatFacts& format) {
  const int k_tiles = ceil_div(call.row_slabs * (kSlabRowBytes * 8 / format.weight_bits), kTileInputs);
  call.scales_offset = sizeof(GroupShared) + (call.columns + call.has(kNorm)) * call.x_pitch;
  call.group_bytes =
      round_up<int>(call.scales_offset + size_window(call, format.scales, call.tile_rows, 8, k_tiles, 0),
                    alignof(GroupShared));
  call.first_group_offset = call.streaming_warps * call.ring_bytes;
  return call.first_group_offset + int64_t{call.groups} * call.group_bytes;
}

}  // namespace

LaunchShape lay_out(FewRowsCall& call, const FormatFacts& format, const Route& route,
                    const DeviceFacts& device) {
  const LaunchShape none = {dim3(0), 0};
  call.row_bytes = call.k / 8 * format.weight_bits, call.row_slabs = ceil_div(call.row_bytes, kSlabRowBytes);
  call.columns = (call.has_experts() ? 1 : call.m) << call.terms_log2, call.x_columns = Divisor(call.columns);
  call.groups = route.combines ? call.routing.top_k : 1, call.group_bits = ceil_log2(call.groups);
  call.x_bytes = call.row_slabs * (kSlabRowBytes * 8 / format.weight_bits * format.operand_bytes);
  if (int64_t{call.x_bytes} * call.columns * call.groups > device.max_shared_bytes) return none;
  call.x_live_bytes = call.k * format.operand_bytes, call.x_in_bytes = in_bytes(call.x);
  call.x_pitch = call.x_bytes +
                 (format.order == Order::natural ? 16 : 64);  // Columns that are read together share no bank

  const int64_t stride = call.weight.stride[1], lower = (call.stack_shift ? call.stack_rows : 8) * stride;
  call.row_offsets[0] = 4 * stride, call.row_offsets[1] = lower, call.row_offsets[2] = lower + 4 * stride;
  call.third_row = call.stack_shift ? 0 : 8;
  call.ring_bytes = ring_stages(format.weight_bits) * kSlabBytes;
  call.prefetched_slabs = call.has_experts() ? 2 : 1;
  if (call.has(kXGroupScales)) call.features &= ~kConstantWeights;  // They come with the weights' scales

  // As few whole waves of blocks as shared memory allows. Block scales need each half of a warp's rows in one
  // block.
  const int matrices = call.has_experts() ? call.pairs() / call.groups : call.batches;
  const int row_multiple = call.has(kBlockScales) ? 8 << call.stack_shift : 4;
  const int most_teams = std::max(1, (route.combines       ? kUsualWarps
                                      : call.has_experts() ? kMostExpertTeams
                                                           : kMostStreamingWarps) /
                                         call.groups);
  for (int teams = most_teams; teams > 0; teams = call.teams.value - 1) {
    const int64_t waves =
        ceil_div<int64_t>(int64_t{ceil_div(call.n, teams * kWarpRows)} * matrices, device.multiprocessors);
    const int64_t rows = ceil_div<int64_t>(call.n, waves * device.multiprocessors / matrices);
    call.tile_rows = std::max(kWarpRows, round_up(static_cast<int>(rows), row_multiple));
    form_teams(call, kUsualWarps);
    if (place_groups(call, format) > device.max_shared_bytes) form_teams(call, kUsualWarps / 2);
    const int64_t bytes = place_groups(call, format);
    if (bytes > device.max_shared_bytes) continue;
    // With a head start the streaming warps have the time to prefetch for themselves.
    if (!call.has_head_start) call.first_lines = {call, {call.tile_rows}, format.weight_bits, kFirstLines};
    const LaunchShape launch = {dim3(ceil_div(call.n, call.tile_rows), matrices),
                                (call.streaming_warps + place_epilogue_warps(call)) * kWarpSize,
                                static_cast<int>(bytes)};
    // A product that starts before its wait, as an expert layer's second does, must fit beside the one ahead.
    return call.has_experts() && call.constant_weights && !route.packs_x ? launch
                                                                         : kept_alone(launch, device);
  }
  return none;
}

bool fits_few_rows(const Problem& problem, const Weights& weights, const Route& route,
                   const DeviceFacts& device) {
  const FormatFacts format = format_facts(problem, weights, route.operand);
  FewRowsCall call = {make_call(problem, weights, format)};
  return lay_out(call, format, route, device).threads > 0;
}

}  // namespace decodeops::gemv
