// rope_paged_decode: attention's few-rows mainloop, with RoPE and the cache write in its query loader.
//
// No block reads what another puts in the cache. The mainloop sees only the older keys, and the block that
// starts a request adds the new one as one more partial result.
#include "layers/rope_decode.h"

#include "attention/few_rows/mainloop.cuh"
#include "device/cache.cuh"
#include "layers/heads.cuh"

namespace decodeops::layers {
namespace {

using attention::kN8Rows;

struct RopeDecodeCall : attention::DecodeCall {
  rope::RopeAppendParams rope;
};

// A lane has two octets of a query row. It also turns the same two of the new key, and so can score it.
template <class T, class Cache, int kHeadSize>
struct RopeLoader {
  using Math = attention::Products<Cache, kHeadSize, 1>;
  using Call = RopeDecodeCall;
  using Stored = std::conditional_t<Math::kIsFp8, uint2, uint4>;  // An octet of the cache
  static constexpr int kLanes = kHeadSize / rope::kVectorWidth, kWarps = kN8Rows * kLanes / kWarpSize;
  static constexpr bool kHasNewKey = true;

  struct Staged : attention::Queries<Math, kN8Rows> {
    attention::Softmax new_softmax[kN8Rows];  // Empty unless the segment starts its request
    alignas(16) float new_value[kHeadSize];

    __device__ attention::Partial<> new_key(int row, int column) const {
      return {new_softmax[row], {at<float4>(new_value + column)}};
    }
  };

  const Call& call;
  const attention::Place place;
  const rope::Rotation& rotation = call.rope.rotation;
  const CacheWrite& write = call.rope.write;
  const int row = threadIdx.x / kLanes % kN8Rows, lane = threadIdx.x % kLanes;
  const attention::QueryRow query = {call, place.kv_head, place.first_row + row};
  const int turning_lanes = rotation.width / rope::kVectorWidth;
  const bool turns = lane < turning_lanes, is_split = turns && !rotation.interleaved;
  const int octets[2] = {is_split ? lane : 2 * lane, is_split ? turning_lanes + lane : 2 * lane + 1};
  attention::HeadTerms terms = {};
  PendingIndex position = {};
  uint4 q[2] = {};

  // Only starts the loads.
  __device__ void fetch(const attention::Segment& segment, bool is_early) {
    position.fetch(rotation.positions, segment.request.index);
    load(q, call.q, segment.request.index, query.head, query.q_token == 0);
    if (is_early && query.q_token == 0) terms = attention::load_head_terms(call, place.kv_head, query.head);
  }

  // The math warps wait only for the queries.
  __device__ void store(Staged& staged, const attention::Segment& segment, Barrier& full) {
    const int token = segment.request.index;
    const bool has_new_key = attention::uniform(segment.first_tile == segment.request.first_tile());
    const bool has_angles = uint32_t(position.get()) < uint32_t(rotation.max_positions);
    PendingOctet pending_cos, pending_sin;
    if (turns && has_angles) {
      const char* angles = row_at(rotation.cos_sin, position.get());
      pending_cos.fetch(angles, lane, rotation.cos_sin.dtype);
      pending_sin.fetch(angles, turning_lanes + lane, rotation.cos_sin.dtype);
    }
    uint4 k[2], v[2];
    load(k, write.k, token, place.kv_head, has_new_key), load(v, write.v, token, place.kv_head, has_new_key);
    const int64_t slot = load_wide_index(write.slots, token);
    const PendingFloat k_scale(write.k_scale, place.kv_head);

    const auto turn = [&](rope::Values& x, const Floats& norm) {
      if (norm.data) {
        PendingOctet weights[2];
        for (int i = 0; i < 2; ++i) {
          if (is_live(i)) weights[i].fetch(norm.data, octets[i], norm.dtype);
        }
        rope::normalize(x, weights, norm.dtype, call.head_size, kLanes == 8 ? 3 : 2, call.rope.eps);
      }
      Octet cos = pending_cos.get(rotation.cos_sin.dtype);
      for (float& value : cos.value) value = has_angles ? value : NAN;
      if (turns) rope::turn_octets(x, cos, pending_sin.get(rotation.cos_sin.dtype), rotation.interleaved);
    };
    rope::Values queries = {widened(q[0]), widened(q[1])};
    turn(queries, call.rope.q_norm);
    for (int i = 0; i < 2; ++i) q[i] = pack_octet(queries[i], kDTypeOf<T>);
    attention::HeadTerms fitted = terms;
    fitted.scale *= stage_query<T, Math>(staged.rows[row], octets, q[0], q[1]);
    if (lane == 0) staged.describe(row, call, segment.request, query, fitted);
    full.arrive();

    rope::Values values = {widened(v[0]), widened(v[1])};
    if (has_new_key) append(values, write.v_cache, slot, terms.v_scale);
    for (int i = 0; i < 2 && row == 0; ++i) store_octet(staged.new_value, octets[i], DType::f32, values[i]);
    attention::Softmax softmax;
    if (has_new_key) {
      rope::Values keys = {widened(k[0]), widened(k[1])};
      turn(keys, call.rope.k_norm);
      append(keys, write.k_cache, slot, k_scale.get(write.k_scale, 1));
      float score = 0;
#pragma unroll
      for (int i = 0; i < 16; ++i) score = fmaf(widened(q[i / 8])[i % 8], keys[i / 8][i % 8], score);
      softmax = {sum_lanes<1, kLanes>(score) * terms.scale, 1};
    }
    if (lane == 0) staged.new_softmax[row] = softmax;
  }

  __device__ bool is_live(int i) const { return 8 * octets[i] < call.head_size; }

  __device__ void load(uint4 (&to)[2], const Rows<2>& rows, int token, int head, bool exists) const {
    const auto* from = reinterpret_cast<const uint4*>(typed_row_at<kDTypeOf<T>>(rows, token, head));
#pragma unroll
    for (int i = 0; i < 2; ++i) to[i] = exists && is_live(i) ? from[octets[i]] : uint4{};
  }

  __device__ static Octet widened(uint4 pairs) { return unpack_octet(pairs, kDTypeOf<T>); }

  __device__ static Octet widened(uint2 codes) {
    return unpack_octet({fp8_to_halves<e4m3, 0, 1>(codes.x), fp8_to_halves<e4m3, 2, 3>(codes.x),
                         fp8_to_halves<e4m3, 0, 1>(codes.y), fp8_to_halves<e4m3, 2, 3>(codes.y)},
                        DType::f16);
  }

  // Leaves in x what the cache holds. The first query row's lanes write it.
  __device__ void append(rope::Values& x, const Rows<3>& cache, int64_t slot, float scale) const {
    char* const cached = place.first_row + row == 0 ? cache_row(write, cache, slot, place.kv_head) : nullptr;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      Stored stored;
      store_in_cache(reinterpret_cast<char*>(&stored), 0, kDTypeOf<Cache>, x[i], scale);
      if (cached && is_live(i)) reinterpret_cast<Stored*>(cached)[octets[i]] = stored;
      x[i] = widened(stored);
    }
  }
};

template <class T, class Cache>
void launch_rope_decode(RopeDecodeCall& call, const Gpu& gpu) {
  constexpr int kLargest = kMaxRopeDecodeHeadSize;
  if (call.head_size <= 64)
    return attention::launch_few_rows<Cache, 64, 1, RopeLoader<T, Cache, 64>>(call, gpu);
  attention::launch_few_rows<Cache, kLargest, 1, RopeLoader<T, Cache, kLargest>>(call, gpu);
}

}  // namespace

void rope_paged_decode(const attention::DecodeParams& attention, const rope::RopeAppendParams& rope,
                       const Gpu& gpu) {
  RopeDecodeCall call = {attention::make_call(attention), rope};
  const auto launch_as = [&](auto element) {
    using T = decltype(element);
    is_fp8(call.k.dtype) ? launch_rope_decode<T, e4m3>(call, gpu) : launch_rope_decode<T, T>(call, gpu);
  };
  call.q.dtype == DType::f16 ? launch_as(half()) : launch_as(bfloat16());
}

}  // namespace decodeops::layers
