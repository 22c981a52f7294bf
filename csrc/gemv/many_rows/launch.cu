// Launches a product with many rows.
#include "device/launch.cuh"

#include "gemv/many_rows/mainloop.cuh"

namespace decodeops::gemv {

void many_rows(const Problem& problem, const Weights& weights, const Route& route, char* scratch,
               const Gpu& gpu) {
  const FormatFacts format = format_facts(problem, weights, route.operand);
  MainloopCall call = {{make_call(problem, weights, format)}};
  const LaunchShape shape = lay_out(call, format, choose_tiles(call, format, gpu.device), gpu.device);
  const Scheduler& scheduler = call.scheduler;
  call.weight_tiles =
      tensor_map({call.weight.data, call.weight.stride[1], call.weight.stride[0],
                  call.k / 8 * format.weight_bits, call.n, call.batches, format.weight_bits == 4 ? 64 : 128,
                  scheduler.tile_rows >> call.epilogue.is_stacked},
                 gpu.device);
  if (call.has_experts()) {
    sort_pairs(call, scratch, gpu);
  } else {
    const auto x = in_bytes(call.x);
    call.x_tiles =
        tensor_map({x.data, x.stride[1], x.stride[0], call.x_length * format.operand_bytes, scheduler.columns,
                    call.batches, 128, scheduler.column_step / scheduler.x_sharers},
                   gpu.device);
  }
  with_format(problem, weights, route.operand, [&](auto tag) {
    using Format = typename decltype(tag)::Type;
    if constexpr (!Format::kIsRare) {
      if (scheduler.tile_columns > kNarrowColumns)
        return launch<many_rows_kernel<Format, kWideColumns>>(gpu, shape, call);
    }
    launch<many_rows_kernel<Format, kNarrowColumns>>(gpu, shape, call);
  });
}

}  // namespace decodeops::gemv
