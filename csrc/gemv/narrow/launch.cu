// Chooses the narrow kernel's format, and launches it.
#include "gemv/narrow/kernel.cuh"
#include "gemv/pack.cuh"

namespace decodeops::gemv {
namespace {

// Returns use(format), whose argument only names a type.
template <class Use>
auto with_format(const Problem& problem, const Weights& weights, Use use) {
  const auto with_operand = [&](auto operand) {
    using T = decltype(operand);
    if (weights.format == WeightFormat::plain) return use(Plain<T>());
    if (weights.format == WeightFormat::bytes) return use(Bytes<T>());
    if (weights.format == WeightFormat::fp4) return use(Fp4<T>());
    if (has_short_groups(weights.group_size, problem.k)) return use(Int4<T, 32, true>());
    return weights.zeros.data ? use(Int4<T, 128, true>()) : use(Int4<T, 128, false>());
  };
  if (problem.x.dtype == DType::i8) return use(Int4ByInt8());
  // Scaled FP4 values of x are exact in fp16, whose weights are the cheaper to scale.
  return problem.x.dtype == DType::f16 || problem.x.dtype == DType::e2m1x2 ? with_operand(half())
                                                                           : with_operand(bfloat16());
}

// Nothing if x does not fit, or the kernel cannot apply its norm or x_perm.
template <class Format>
std::optional<NarrowCall> plan(const Problem& problem, const Weights& weights, const DeviceFacts& device) {
  if (problem.x_perm.data) return {};
  Call call;
  static_cast<Problem&>(call) = problem;
  call.sides = side_arrays(problem, weights);
  call.chunks = ceil_div(problem.k, Format::kInputs);
  call.row_bytes = problem.k / 8 * (8 * kUnitRowBytes / Format::kInputs);
  call.output_scale = Format::kOutputScale;
  call.fuses_outputs = problem.gated || problem.residual.data;
  call.out_rows = problem.m;
  call.terms = problem.x.dtype == DType::f32 ? 3 : 1;
  const auto planned = plan_narrow(call, narrow_format<Format>(), device);
  return planned && problem.norm_weight.data && !planned->can_normalize() ? std::nullopt : planned;
}

Problem without_norm_or_perm(Problem problem) {
  problem.norm_weight = {}, problem.x_perm = {};
  return problem;
}

// Applies both to a 16-bit x in a launch of its own.
template <class T>
Problem with_packed_x(const Problem& problem, const Gpu& gpu) {
  PackCall pack = {problem};
  pack.packed = static_cast<uint4*>(gpu.scratch(problem.m * packed_row_bytes(problem.k)));
  pack_x<PlainTile<T>>(pack, problem.m, gpu);
  Problem packed = without_norm_or_perm(problem);
  packed.x = {pack.packed, {0, packed_row_bytes(problem.k) / 2}, problem.x.dtype};
  packed.constant_weights = true;  // The packing has waited for whatever wrote them
  return packed;
}

}  // namespace

bool fits_narrow(const Problem& problem, const Weights& weights, const DeviceFacts& device) {
  if (problem.m > kMaxNarrowColumns) return false;
  const bool keeps_bytes =
      weights.format == WeightFormat::int4 && !has_short_groups(weights.group_size, problem.k);
  if (problem.has_byte_x() && !keeps_bytes) return false;
  return with_format(problem, weights, [&](auto format) {
    return plan<decltype(format)>(is_operand_already(problem) ? without_norm_or_perm(problem) : problem,
                                  weights, device)
        .has_value();
  });
}

void narrow(const Problem& problem, const Weights& weights, const Gpu& gpu) {
  with_format(problem, weights, [&](auto format) {
    using Format = decltype(format);
    auto call = plan<Format>(problem, weights, gpu.device);
    if (!call) {
      const auto pack = problem.x.dtype == DType::f16 ? with_packed_x<half> : with_packed_x<bfloat16>;
      call = plan<Format>(pack(problem, gpu), weights, gpu.device);
    }
    launch_narrow<Format>(call.value(), gpu);
  });
}

}  // namespace decodeops::gemv
