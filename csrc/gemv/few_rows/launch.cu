// Launches a product with few rows.
#include "device/launch.cuh"

#include "core/early_start.h"
#include "gemv/few_rows/mainloop.cuh"

namespace decodeops::gemv {

void few_rows(const Problem& problem, const Weights& weights, const Route& route, const Gpu& gpu) {
  const FormatFacts format = format_facts(problem, weights, route.operand);
  FewRowsCall call = {make_call(problem, weights, format)};
  call.has_head_start = gpu.device.dependent_launch && should_start_early(gpu.stream);
  const LaunchShape shape = lay_out(call, format, route, gpu.device);
  with_format(problem, weights, route.operand, [&](auto tag) {
    using Format = typename decltype(tag)::Type;
    if constexpr (!std::is_same_v<typename Format::Operand, e4m3>)
      launch<few_rows_kernel<Format>>(gpu, shape, call);
  });
}

}  // namespace decodeops::gemv
