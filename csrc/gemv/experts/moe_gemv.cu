#include "gemv/experts/dispatch.cuh"
#include "gemv/experts/general.cuh"

namespace decodeops::gemv {

void few_tokens(const Problem& problem, const Routing& routing, const Weights& weights, const Gpu& gpu) {
  with_expert_format(problem, weights, [&](auto format) {
    using Format = decltype(format);
    ExpertCall call = {};
    static_cast<RoutedCall&>(call) = routed_call(problem, routing, weights, Format::kInputs);
    const LaunchShape shape = plan_experts(call, kUnitFacts<Format>, gpu.device);
    launch<experts_kernel<Format>>(gpu, shape, call);
  });
}

}  // namespace decodeops::gemv
