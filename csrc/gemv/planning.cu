// What the plans of both mainloops share.
#include <algorithm>
#include <numeric>
#include <utility>

#include "gemv/first_lines.cuh"
#include "gemv/launchers.cuh"

namespace decodeops::gemv {
namespace {

// The strides count entries.
SideArray side_array(const Problem& problem, const void* data, const int64_t (&strides)[2], int entry_bytes,
                     int groups) {
  if (!data) return {};
  SideArray array = {static_cast<const char*>(data), nullptr,
                     strides[0] * entry_bytes,       strides[1] * entry_bytes,
                     ceil_log2(entry_bytes),         groups * entry_bytes};
  array.end = array.data + (problem.batches - 1) * array.matrix_stride + (problem.n - 1) * array.row_stride +
              array.row_bytes;
  const bool ends_with_piece = reinterpret_cast<uintptr_t>(array.end) % 16 == 0;
  array.safe_rows = ends_with_piece ? problem.n : array.row_stride > 0 ? problem.n - 32 : 0;
  return array;
}

uint32_t features_of(const Problem& problem, const Weights& weights) {
  const Epilogue& epilogue = problem.epilogue;
  const bool has_x_groups = problem.x_scales.stride[2] != 0;
  const bool has_usual_gate = epilogue.activation == (epilogue.gated ? Activation::silu : Activation::none) &&
                              epilogue.gate_limit == INFINITY;
  const bool has_vectors =
      problem.n % (8 << epilogue.gated) == 0 && epilogue.out.dtype != DType::f32 && problem.terms_log2 == 0;
  const std::pair<Feature, bool> features[] = {
      {kExperts, problem.has_experts()},
      {kConstantWeights, problem.constant_weights},
      {kZeros, weights.zeros.data},
      {kFp16Scales, weights.scales.dtype == DType::f16},
      {kFp32Scales, weights.scales.dtype == DType::f32},
      {kBlockScales, has_x_groups || problem.block_scales.entries.data},
      {kXGroupScales, has_x_groups},
      {kXRowScales, !has_x_groups && problem.x_scales.data},
      {kAffine, epilogue.alpha.row.data || epilogue.bias.row.data || problem.routing.input_scales.data},
      {kActivation, epilogue.activation != Activation::none},
      {kVectorOutputs, has_vectors},
      {kUsualOutputs, has_vectors && has_usual_gate},
      {kResidual, epilogue.residual.data},
      {kWholeVectors, problem.n % 8 == 0},
      {kFp16Out, epilogue.out.dtype == DType::f16},
      {kFp32Out, epilogue.out.dtype == DType::f32},
      {kNorm, problem.prologue.norm_weight.data},
      {kByteX, problem.has_byte_x()},
      {kFp4X, problem.x.dtype == DType::e2m1x2},
  };
  uint32_t word = 0;
  for (const auto& [feature, is_present] : features) word |= is_present * feature;
  return word;
}

}  // namespace

Call make_call(const Problem& problem, const Weights& weights, const FormatFacts& format) {
  Call call = {};
  static_cast<Problem&>(call) = problem;
  call.features = features_of(problem, weights);
  call.gate_shift = problem.epilogue.gated, call.pair_shift = call.stack_shift = problem.epilogue.is_stacked;
  call.stack_rows = problem.n >> call.stack_shift;
  call.out_row_bytes = (problem.n >> call.gate_shift) * bytes_of(problem.epilogue.out.dtype);
  call.out_matrix_bytes = problem.epilogue.out.stride[0] * bytes_of(problem.epilogue.out.dtype);
  call.output_scale = format.output_scale;
  call.pairs_per_x_row = Divisor(problem.routing.has_x_for_each_pair ? 1 : problem.routing.top_k);
  if (format.scales != ScaleKind::groups) return call;
  const int groups = ceil_div(problem.k, weights.group_size);
  call.scales =
      side_array(problem, weights.scales.data, weights.scales.stride, bytes_of(weights.scales.dtype), groups);
  call.zeros = side_array(problem, weights.zeros.data, weights.zeros.stride, 1, groups);
  // A lone group of INT4 also covers the padding after K. But the usual layout counts groups of a k-tile
  // itself.
  const bool is_stretched =
      weights.format == WeightFormat::int4 && groups == 1 && weights.group_size != kTileInputs;
  call.group = Divisor(is_stretched ? round_up(problem.k, 2 * kTileInputs) : weights.group_size);
  return call;
}

int size_window(Call& call, ScaleKind kind, int rows, int columns, int k_tiles, int first_k_tile_step) {
  rows = round_up(rows, kWarpRows);
  if (kind != ScaleKind::groups) {
    call.line_columns = call.has(kXGroupScales) ? columns : 0;
    call.line_bytes = call.has(kBlockScales) ? (call.line_columns + rows / 8) * sizeof(float) : 0;
    return round_up(k_tiles * call.line_bytes, 16);
  }
  const int group = call.group.value, step = first_k_tile_step * kTileInputs;
  const bool starts_with_group = step % group == 0;
  const int entries = ceil_div(k_tiles * kTileInputs, group) + !starts_with_group;
  int bytes = 0;
  for (SideArray* array : {&call.scales, &call.zeros}) {
    if (!array->data) continue;
    const int64_t starts = reinterpret_cast<uintptr_t>(array->data) | array->matrix_stride |
                           array->row_stride | (starts_with_group ? step / group : 1) << array->entry_shift;
    const int most_offset = 16 - static_cast<int>(std::gcd<int64_t>(starts, 16));
    array->window_row_bytes = round_up((entries << array->entry_shift) + most_offset, 16);
    array->piece_bits = std::min(ceil_log2(array->window_row_bytes / 16), 3);
    array->pitch = array->window_row_bytes | 16;  // Which spreads rows over the banks
    array->offset = bytes;
    bytes += rows * array->pitch;
  }
  return bytes;
}

FirstLines::FirstLines(const Call& call, const Grid& grid, int weight_bits, int most_lines) {
  if (call.has_experts() || call.batches > 1 ||
      std::max(call.weight.stride[1], call.scales.row_stride) > UINT32_MAX)
    return;
  weights_ = call.weight.data, stride_ = static_cast<uint32_t>(call.weight.stride[1]);
  scales_ = call.scales.data, scale_stride_ = static_cast<uint32_t>(call.scales.row_stride);
  last_row_ = call.n - 1, stack_rows_ = call.stack_rows, last_byte_ = call.k / 8 * weight_bits - 1;
  y_bytes_ = grid.y_inputs / 8 * weight_bits;
  y_scale_bytes_ = scales_ ? grid.y_inputs / call.group.value << call.scales.entry_shift : 0;
  const uint32_t share = ceil_div(1 << 16, grid.column_tiles);
  x_step_ = grid.x_step * share, y_step_ = grid.y_step * share;
  if (weight_bits == 4) most_lines /= 2;  // More would hold up the scales
  const int row_lines = std::clamp<int>(most_lines / grid.tile_rows, 1,
                                        ceil_div<int>(y_bytes_ ? y_bytes_ : last_byte_, kLineBytes));
  tile_rows_ = static_cast<uint16_t>(grid.tile_rows);
  line_bits_ = static_cast<uint8_t>(ceil_log2(row_lines + 1) - 1);
  stack_shift_ = static_cast<uint8_t>(call.stack_shift);
}

LaunchShape kept_alone(LaunchShape shape, const DeviceFacts& device) {
  if (shape.blocks() <= device.multiprocessors)
    shape.shared_bytes = std::max(shape.shared_bytes, device.solitary_shared_bytes());
  return shape;
}

}  // namespace decodeops::gemv
