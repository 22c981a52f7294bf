// Chooses the narrow kernel's shape.
#include <algorithm>

#include "gemv/narrow/table.cuh"
#include "gemv/output.cuh"

namespace decodeops::gemv {
namespace {

void lay_out(NarrowCall& call, const NarrowFormat& format) {
  const int tiles = ceil_div(call.panel_rows, kUnitRows);
  call.x_bytes = format.x_element_bytes * call.split_chunks * format.unit_inputs;
  call.x_pitch = call.x_bytes + format.x_padding();
  call.scales_offset = call.x_offset + (call.columns + (call.norm_weight.data != nullptr)) * call.x_pitch;
  call.sums_offset = call.scales_offset + call.sides.window_bytes(tiles * kUnitRows);
  call.affine_offset = call.sums_offset + (kNarrowWarps + tiles) * call.columns * kUnitRows * sizeof(float);
  call.residual_offset = call.affine_offset + tiles * kUnitRows * sizeof(Affine);
  // One piece more, since a panel may start anywhere within the first.
  call.residual_pitch = call.residual.data ? tiles * kUnitRows * call.residual_bytes + 16 : 0;
  call.table_offset = call.residual_offset + call.m * call.residual_pitch;
  call.table_lines = call.bytes.changes_along_k() ? call.split_chunks : format.is_block_scaled;
  call.table_pitch = call.table_lines > 1 ? ScaleTable::kLineBytes : 0;
  call.shared_bytes = call.table_offset + call.table_lines * ScaleTable::kLineBytes;
}

// Takes as few whole waves of blocks as shared memory allows. Returns their number, or 0 if none do.
int choose_panels(NarrowCall& call, const NarrowFormat& format, const DeviceFacts& device) {
  if (int64_t{call.split_chunks} * format.unit_inputs * call.columns > device.max_shared_bytes) return 0;
  call.sides.size_windows(call.split_chunks * format.unit_inputs);
  call.panel_rows = 0;
  lay_out(call, format);
  const int row_bytes = call.sides.window_bytes(1) + call.columns * sizeof(float) + sizeof(Affine) +
                        call.m * call.residual_bytes;
  const int most_rows = std::min(
      kNarrowThreads, (device.max_shared_bytes - call.shared_bytes) / row_bytes / kUnitRows * kUnitRows);
  if (most_rows < kUnitRows) return 0;

  const int clusters = device.clusters[call.splits];
  const int64_t waves = ceil_div<int64_t>(int64_t{ceil_div(call.n, most_rows)} * call.batches, clusters);
  call.panel_rows = std::max<int>(kUnitRows, ceil_div<int64_t>(call.n, waves * clusters / call.batches));
  call.panel_rows = round_up(call.panel_rows, 4);  // For whole vectors of outputs
  lay_out(call, format);
  return static_cast<int>(std::min<int64_t>(waves, INT32_MAX));
}

int units_per_warp(const NarrowCall& call) {
  return ceil_div(ceil_div(call.panel_rows, kUnitRows) * call.split_chunks, kNarrowWarps);
}

// Every block converts x anew, which pays for one band only. Block-scaled formats have no code for it.
int most_rows_of_x(const Call& call, const NarrowFormat& format) {
  if (is_operand_already(call) || format.x_element_bytes == 1) return format.most_columns();
  return format.is_block_scaled ? 0 : 8 / call.terms;
}

// Costs are rough times on an H200, in microseconds.
float cost_of_x(const NarrowCall& call) { return call.columns * call.x_bytes / 40e3f; }

float cost_of_block(const NarrowCall& call) {
  const float cluster = call.splits > 1 ? 0.6f + 0.05f * call.splits : 0;
  return 2 + cost_of_x(call) + units_per_warp(call) * (call.columns > 8 ? 1.3f : 1) + cluster;
}

}  // namespace

std::optional<NarrowCall> plan_narrow(const Call& common, const NarrowFormat& format,
                                      const DeviceFacts& device) {
  if (common.m > most_rows_of_x(common, format)) return {};
  NarrowCall call = {};
  static_cast<Call&>(call) = common;
  call.columns = call.m * call.terms;
  call.residual_bytes = call.residual.data ? bytes_of(call.residual.dtype) : 0;
  call.one_over_k = 1.0f / call.k;
  call.x_offset = kNarrowWarps * format.stages(ceil_div(call.columns, 8)) * kUnitBytes;

  std::optional<NarrowCall> best;
  float best_cost = INFINITY;
  for (int splits = 1; splits <= call.most_splits(device); ++splits) {
    call.split_chunks = ceil_div(call.chunks, splits);
    call.splits = ceil_div(call.chunks, call.split_chunks);
    const int waves = choose_panels(call, format, device);
    if (waves == 0) continue;
    const float cost = waves * cost_of_block(call);
    if (cost < best_cost) best = call, best_cost = cost;
    if (waves == 1 && cost_of_x(call) < 1) break;  // More splits have nothing left to save
  }
  if (!best) return {};

  best->warp_units = Divisor(units_per_warp(*best));
  best->split_divisor = Divisor(best->splits);
  best->chunk_divisor = Divisor(best->split_chunks);
  best->panel_quads = Divisor(ceil_div(best->panel_rows, 4));
  best->x_rows_log2 = ceil_log2(best->m);
  return best;
}

}  // namespace decodeops::gemv
