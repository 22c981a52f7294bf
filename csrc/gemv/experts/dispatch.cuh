// Chooses the format of a product with experts.
#pragma once

#include "gemv/experts/call.cuh"
#include "gemv/experts/formats.cuh"

namespace decodeops::gemv {

template <class Format>
constexpr UnitFacts kUnitFacts = {Format::kInputs,      kExpertStages<Format>, kWindowRows<Format>,
                                  kExpertBands<Format>, kLoneWarps<Format>,    (kRowsPerScale<Format> > 0)};

RoutedCall routed_call(const Problem& problem, const Routing& routing, const Weights& weights,
                       int unit_inputs);

// Returns launch(format), whose argument only names a type.
template <class Launch>
auto with_expert_format(const Problem& problem, const Weights& weights, Launch launch) {
  const auto with_operand = [&](auto operand) {
    using T = decltype(operand);
    if (weights.format == WeightFormat::plain) return launch(Plain<T>());
    if (weights.format == WeightFormat::bytes) return launch(BlockFp8());
    if (weights.format == WeightFormat::fp4) return launch(Fp4<T>());
    if (has_short_groups(weights.group_size, problem.k)) return launch(Int4<T, 32, true>());
    return weights.zeros.data ? launch(Int4<T, 128, true>()) : launch(Int4<T, 128, false>());
  };
  return problem.x.dtype == DType::f16 ? with_operand(half()) : with_operand(bfloat16());
}

}  // namespace decodeops::gemv
