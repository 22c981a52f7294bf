// Chooses how a product runs, and runs it. The thresholds are from an H200, and stand nowhere else.
#include <algorithm>

#include "gemv/launchers.cuh"

namespace decodeops::gemv {
namespace {

constexpr int kMostFewColumns = 8, kMostFewPairs = 40;
constexpr int64_t kMostFewInputs = 60 << 10;  // Of all rows of x. More leave too little room for weights
constexpr int kMostCombinedChoices = 12;
// Up to here, decoding INT4 in x's own order costs less than a launch that arranges x.
constexpr int64_t kMostWeightsInOrder = 1 << 26;
// In tiles up to so wide INT4 stays exact, since scaling the sums costs no more than scaling the weights.
constexpr int kMostExactColumns = 96, kMostExactPairsOfExpert = 56, kMostColumns = 128;
// More rows go in passes. That bounds the scratch memory, and the counts of tiles.
constexpr int kMostPackedColumns = 8192, kMostPlainColumns = 1 << 24;
constexpr int64_t kMostPackedBytes = 128 << 20;

int terms_log2(const Problem& problem) { return problem.x.dtype == DType::f32 ? 2 : 0; }

// fp16 holds any 8-bit or FP4 x exactly. Only wgmma multiplies e4m3.
DType operand_for(const Problem& problem, const Weights& weights, DType x, bool has_wgmma) {
  if (weights.format == WeightFormat::bytes && x == weights.dtype &&
      (x == DType::i8 || (x == DType::e4m3 && has_wgmma)))
    return x;
  // A code less its zero point need not fit a byte, and a bad index in x_perm must give NaN.
  if (weights.format == WeightFormat::int4 && x == DType::i8 && !weights.zeros.data &&
      !problem.prologue.x_perm.data && !has_short_groups(weights.group_size, problem.k))
    return x;
  return x == DType::bf16 || x == DType::f32 ? DType::bf16 : DType::f16;
}

// Each pair reads its expert's weights anew, which pays while few experts are chosen twice.
bool has_few_rows(const Problem& problem, const Weights& weights) {
  if (!problem.has_experts()) {
    const int64_t columns = int64_t{problem.m} << terms_log2(problem);
    return columns <= kMostFewColumns && (problem.m == 1 || columns * problem.k <= kMostFewInputs);
  }
  return problem.m <= (weights.format == WeightFormat::plain ? 2 : 4) ||
         problem.pairs() <= std::min(kMostFewPairs, problem.batches / 2);
}

// The few-rows mainloop widens an FP4 x under NVFP4 weights, if it can copy the scales as whole words.
bool widens_fp4(const Problem& problem, const Weights& weights) {
  const auto& [data, stride] = problem.prologue.fp4_scales;
  return weights.group_size == Fp4<half>::kGroupSize && stride[2] == 1 &&
         (reinterpret_cast<uintptr_t>(data) | stride[0] | stride[1] | problem.k / Fp4<half>::kGroupSize) %
                 4 ==
             0;
}

Route few_rows_route(const Problem& problem, const Weights& weights) {
  const Prologue& prologue = problem.prologue;
  const DType x = problem.x.dtype;
  Route route = {Kernel::few_rows, operand_for(problem, weights, x, false)};
  route.packs_x = x == DType::f32 || (x == DType::e2m1x2 && !widens_fp4(problem, weights)) ||
                  prologue.x_perm.data || prologue.gate != Activation::none ||
                  (prologue.norm_weight.data && prologue.norm_weight.dtype != x);
  route.combines = problem.routing.weights.row.data && problem.routing.top_k <= kMostCombinedChoices &&
                   problem.epilogue.activation == Activation::none;
  return route;
}

// The tensor cores truncate their sums, which over all of K would show in an fp32 result.
bool chains(const Problem& problem, const Weights& weights, DType operand, const DeviceFacts& device) {
  if (!device.has_wgmma || problem.batch_invariant || problem.x.dtype != operand ||
      problem.epilogue.out.dtype == DType::f32)
    return false;
  if (weights.format == WeightFormat::fp4) return weights.group_size == Fp4<half>::kGroupSize;
  if (weights.format != WeightFormat::int4 || weights.scales.dtype != operand ||
      problem.m <= kMostExactColumns)
    return false;
  if (weights.zeros.data && problem.k % kTileInputs) return false;  // The padding after K could overflow
  if (problem.has_experts()) return problem.pairs() > kMostExactPairsOfExpert * problem.batches;
  return problem.m > kMostExactColumns * int64_t{ceil_div(problem.m, kMostColumns)} ||
         has_short_groups(weights.group_size, problem.k);
}

Route many_rows_route(const Problem& problem, const Weights& weights, const DeviceFacts& device) {
  const Prologue& prologue = problem.prologue;
  Route route = {Kernel::many_rows};
  // x would be packed anyway, and the 8-bit tensor cores need no decoding.
  route.quantizes_x =
      prologue.quantization != Quantization::none && (weights.dtype == DType::i8 || device.has_wgmma);
  route.operand =
      operand_for(problem, weights, route.quantizes_x ? weights.dtype : problem.x.dtype, device.has_wgmma);
  Problem unpacked = problem;
  unpacked.is_chained = route.chains = chains(problem, weights, route.operand, device);
  unpacked.x_is_in_order = !problem.has_experts() && int64_t{problem.n} * problem.k <= kMostWeightsInOrder;
  route.packs_x = problem.x.dtype != route.operand ||
                  format_facts(unpacked, weights, route.operand).order != Order::natural ||
                  prologue.x_perm.data || prologue.gate != Activation::none || prologue.norm_weight.data;
  return route;
}

// Beyond so many rows cuBLAS is faster, even after paying to dequantise the weights.
int most_own_rows(const Problem& problem, const Weights& weights, const Route& route,
                  const DeviceFacts& device) {
  if (bytes_of(route.operand) == 1 && weights.format == WeightFormat::bytes) return INT32_MAX;
  // Its fast kernels need the rows of the result aligned.
  if (weights.format == WeightFormat::plain) return problem.n % 8 == 0 ? 16 : 384;
  if (!device.has_wgmma) return 384;
  if (weights.format != WeightFormat::int4) return route.chains ? 1536 : 768;
  return route.chains || !has_short_groups(weights.group_size, problem.k) ? 2048 : 384;
}

int most_rows_in_pass(Problem problem, const Route& route) {
  if (!route.packs_x) return kMostPlainColumns;
  problem.m = 1;
  return static_cast<int>(std::clamp<int64_t>(kMostPackedBytes / packed_bytes(problem, route), 1,
                                              kMostPackedColumns >> problem.terms_log2));
}

void skip(Floats& floats, int64_t count) {
  if (floats.data) floats.data = static_cast<const char*>(floats.data) + count * bytes_of(floats.dtype);
}

void skip_rows(Problem& problem, int rows) {
  Routing& routing = problem.routing;
  Epilogue& epilogue = problem.epilogue;
  const int pairs = rows * routing.top_k, x_rows = routing.has_x_for_each_pair ? pairs : rows;
  problem.x.data = row_at(problem.x, 0, x_rows);
  if (auto& scales = problem.prologue.fp4_scales; scales.data) scales.data += x_rows * scales.stride[1];
  if (auto& scales = problem.x_scales; scales.data) scales.data += x_rows * scales.stride[1];
  epilogue.out.data = row_at(epilogue.out, 0, routing.weights.row.data ? rows : pairs);
  skip(epilogue.residual, rows * epilogue.residual_row_stride);
  skip(routing.weights.row, rows * routing.weights.row_stride);
  if (Indices& ids = routing.ids; ids.data)
    ids.data = static_cast<const char*>(ids.data) + pairs * (ids.is_64_bit ? 8 : 4);
  routing.first_pair += pairs;
}

}  // namespace

Route choose_route(const Problem& problem, const Weights& weights, bool suits_cublas,
                   const DeviceFacts& device) {
  const Route many = many_rows_route(problem, weights, device);
  if (problem.batch_invariant) return many;  // It alone adds in one order for any M
  if (has_few_rows(problem, weights)) {
    Route few = few_rows_route(problem, weights);
    Problem packed = problem;
    packed.terms_log2 = terms_log2(problem);
    few.combines = few.combines && fits_few_rows(packed, weights, few, device);
    if (few.combines || fits_few_rows(packed, weights, few, device)) return few;
  }
  return suits_cublas && problem.m > most_own_rows(problem, weights, many, device) ? Route{Kernel::cublas}
                                                                                   : many;
}

void multiply(const Problem& problem, const Weights& weights, const Route& route, const Gpu& gpu) {
  Problem pass = problem;
  pass.terms_log2 = route.quantizes_x ? 0 : terms_log2(problem), pass.x_length = problem.k;
  pass.x_is_in_order = route.kernel == Kernel::many_rows && !route.packs_x, pass.is_chained = route.chains;
  if (!route.quantizes_x && !problem.has_byte_x()) pass.x_scales = {};  // The scale that it might have had
  pass.m = ceil_div<int64_t>(problem.m, ceil_div<int64_t>(problem.m, most_rows_in_pass(pass, route)));

  const bool sorts = problem.has_experts() && route.kernel == Kernel::many_rows;
  const int64_t x_bytes = route.packs_x ? packed_bytes(pass, route) : 0;
  char* scratch = x_bytes || sorts
                      ? static_cast<char*>(gpu.scratch(x_bytes + (sorts ? sorting_bytes(pass) : 0)))
                      : nullptr;
  for (int left = problem.m; left > 0; left -= pass.m, skip_rows(pass, pass.m)) {
    pass.m = std::min(pass.m, left);
    const Problem packed = route.packs_x ? pack_x(pass, weights, route, scratch, gpu) : pass;
    route.kernel == Kernel::few_rows ? few_rows(packed, weights, route, gpu)
                                     : many_rows(packed, weights, route, scratch + x_bytes, gpu);
  }
}

}  // namespace decodeops::gemv
