// Launches a product with many rows.
#include "device/launch.cuh"

#include "gemv/many_rows/mainloop.cuh"

namespace decodeops::gemv {

void many_rows(const Problem& problem, const Weights& weights, const Route& route, char* scratch,
               const Gpu& gpu) {
  const FormatFacts format = format_facts(problem, weights, route.operand);
  MainloopCall call = {{make_call(problem, weights, format)}};
  call.pair_shift = call.gate_shift;
  const TileShape tiles = choose_tiles(call, format, gpu.device);
  const LaunchShape shape = lay_out(call, format, tiles, gpu.device);
  const Scheduler& scheduler = call.scheduler;
  // The partner of a gate is its up, which thus reaches the same thread.
  const int64_t stride = call.weight.stride[1];
  call.weight_tiles =
      tensor_map({call.weight.data, stride << (call.gate_shift - call.stack_shift), call.weight.stride[0],
                  call.k / 8 * format.weight_bits, call.n >> call.gate_shift, call.batches,
                  format.weight_bits == 4 ? 64 : 128, scheduler.tile_rows, tiles.sharers > 1,
                  call.epilogue.gated, call.gate_shift * stride * call.matrix_row(1)},
                 gpu.device);
  if (call.has_experts()) {
    sort_pairs(call, shape.grid.x, scratch, gpu);
    return launch_experts(call, weights, route.operand, shape, gpu);
  }
  const auto x = in_bytes(call.x);
  call.x_tiles = tensor_map({x.data, x.stride[1], x.stride[0], call.x_length * format.operand_bytes,
                             scheduler.columns, call.batches, 128, scheduler.column_step},
                            gpu.device);
  if (tiles.is_swapped) return launch<many_rows_kernel<SwappedFp8, kWideColumns, false>>(gpu, shape, call);
  with_any_format(call, weights, route.operand,
                  [&](auto tag) { launch_many_rows<typename decltype(tag)::Type, false>(call, shape, gpu); });
}

}  // namespace decodeops::gemv
