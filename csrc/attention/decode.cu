// Decode attention's launcher.
#include <algorithm>

#include "attention/schedule.cuh"
#include "attention/splits.cuh"
#include "device/launch.cuh"

namespace decodeops::attention {

template <class Cache>
void launch_decode(DecodeCall& call, const Gpu& gpu);

void plan_splits(DecodeCall& call, int blocks_per_worker, const Gpu& gpu) {
  // Memory is saturated with a few workers fewer. If that lets each take whole requests of a batch of equal
  // lengths, nothing is left to merge.
  const int most = std::max(1, gpu.device.multiprocessors / blocks_per_worker);
  const int whole = call.requests / ceil_div(std::max(call.requests, 1), most);
  call.workers = Divisor(16 * whole >= 15 * most && call.requests % whole == 0 ? whole : most);
  int64_t slots = call.workers.value > 1 ? 2 * call.workers.value : 0;
  if (call.batch_invariant) {
    const int64_t longest = std::min<int64_t>(call.table.width, kMaxLength) * call.table.page_size;
    call.fixed_splits = std::clamp(gpu.device.multiprocessors / call.kv_heads, 1, kMaxFixedSplits);
    call.slots_per_request = static_cast<int>(
        std::clamp<int64_t>(ceil_div<int64_t>(longest, kChunkTiles * kTileKeys), 1, call.fixed_splits));
    slots = call.slots_per_request > 1 ? int64_t{call.requests} * call.slots_per_request : 0;
  }
  const int64_t rows = slots * call.max_q_len * call.q_heads;
  if (rows > INT32_MAX)
    throw std::runtime_error(
        "decodeops: this batch has too many partial results for batch_invariant attention");
  call.partial_values =
      static_cast<float*>(gpu.scratch(rows * (call.head_size * sizeof(float) + sizeof(Softmax))));
  call.partial_softmax = reinterpret_cast<Softmax*>(call.partial_values + rows * call.head_size);
}

DecodeCall derive_call(const DecodeParams& params) {
  DecodeCall call;
  static_cast<DecodeParams&>(call) = params;
  call.page_size = Divisor(std::max(1, params.table.page_size));
  call.group = Divisor(params.q_heads / params.kv_heads);
  call.max_length =
      static_cast<int>(std::min<int64_t>(kMaxLength, kMaxLengthTimesRequests / std::max(1, params.requests)));
  call.cache_is_aligned = is_aligned(params.k) && is_aligned(params.v) && params.head_size % 16 == 0;
  return call;
}

void decode(const DecodeParams& params, const Gpu& gpu) {
  DecodeCall call = derive_call(params);
  switch (params.k.dtype) {
    case DType::f16: launch_decode<half>(call, gpu); break;
    case DType::bf16: launch_decode<bfloat16>(call, gpu); break;
    case DType::e4m3: launch_decode<e4m3>(call, gpu); break;
    case DType::e5m2: launch_decode<e5m2>(call, gpu); break;
    default: launch_decode<float>(call, gpu);
  }
  merge_splits(call, gpu);
}

}  // namespace decodeops::attention
