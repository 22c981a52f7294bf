// The math warps' attention. Keys of earlier steps come through the ring. This step's come from the exchange,
// so that no block reads what another has just put in the cache.
#pragma once

#include "attention/few_rows/products.cuh"
#include "attention/result.cuh"
#include "device/cache.cuh"
#include "layers/block.cuh"
#include "layers/heads.cuh"

namespace decodeops::layers {

__device__ inline float cache_scale(const Step& step, const Layer& layer, int which, int kv_head) {
  Floats scales = which ? step.attention.v_scale : step.attention.k_scale;
  scales.data = which ? layer.cache_scales[1] : layer.cache_scales[0];
  return load_float(scales, kv_head, 1);
}

// A split's row is its softmax state, and then its values in fp32.
__device__ inline uint4* split_row(const Step& step, uint4* set, int index, int row) {
  const int rows = min(kItemRows, step.attention.group.value);
  return set + step.splits_offset + (index * rows + row) * (1 + step.attention.head_size / 4);
}

__device__ inline uint4* result_chunk(const Step& step, uint4* set, const Item& item, int row, int octet) {
  return set + step.products[kOut].x.place((item.first_head + row) * (step.attention.head_size >> 3) + octet,
                                           item.token);
}

template <class T>
__device__ inline uint2 closed(float4 sums, float factor) {
  const float4 x = attention::scaled(sums, factor);
  return {pack<T>(x.x, x.y), pack<T>(x.z, x.w)};
}

template <class T, class Cache, int kHeadSize>
class Attention {
  using Math = attention::Products<Cache, kHeadSize, 1>;
  using Result = attention::WarpResult<kHeadSize>;
  static constexpr int kRowBytes = kHeadSize * sizeof(Cache), kTileBytes = attention::kTileKeys * kRowBytes;
  static constexpr int kStageTiles = key_tiles_per_stage(kRowBytes);
  static constexpr int kWarps = attending_warps(kHeadSize);
  static constexpr int kLanes = kHeadSize / 16;  // That hold a head while it is turned
  enum Role { kQuery, kKey, kValue, kRoles };

 public:
  __device__ Attention(const Step& step, const Layer& layer, uint4* set, const Item& item)
      : step_(step), call_(step.attention), layer_(layer), set_(set), item_(item) {}

  __device__ void run(TeamRing& ring, int warp) const {
    const float v_scale = cache_scale(step_, layer_, 1, item_.kv_head);
    if (warp < kRoles * kItemRows * kLanes / kWarpSize)
      receive_heads(warp * kWarpSize / (kItemRows * kLanes));
    if (warp >= kTeamWarps && 16 * (threadIdx.x - kTeamWarps * kWarpSize) < kMostTokens * kRowBytes)
      at<uint4>(shared().heads.new_rows + kTileBytes + 16 * (threadIdx.x - kTeamWarps * kWarpSize)) = {};
    sync_math_warps();
    attend(ring, warp / kTeamWarps, warp % kTeamWarps);
    const float sum = add_up_warps(ring, v_scale, warp);
    for (const int stage : shared().result_stages) ring.arrive_at(shared().used[stage], 1, sum);
    ring.advance();
    sync_math_warps();  // Or idle warps would go on, and take issue slots from the others
  }

 private:
  // The item's queries, and the new keys and values from its own token back. Other rows become zeros.
  __device__ void receive_heads(int role) const {
    const uint32_t thread = threadIdx.x;
    const int row = thread / kLanes % kItemRows, lane = thread % kLanes;
    const bool has_row = row < (role == kQuery ? item_.rows : max(item_.new_keys, int{item_.writes_cache}));
    const int token = item_.token - (role == kQuery ? 0 : row);
    const int head = role == kQuery ? item_.first_head + row
                                    : call_.q_heads + (role - kKey) * call_.kv_heads + item_.kv_head;
    const int turning_lanes = step_.rotation.width / rope::kVectorWidth;
    const bool turns = role != kValue && lane < turning_lanes,
               is_live = has_row && 16 * lane < call_.head_size;
    const int octets[] = {turns ? lane : 2 * lane, turns ? turning_lanes + lane : 2 * lane + 1};

    const void* norm = role == kQuery ? layer_.head_norms[0] : role == kKey ? layer_.head_norms[1] : nullptr;
    PendingOctet weights[2];
    if (is_live && norm) {
      for (int i = 0; i < 2; ++i) weights[i].fetch(norm, octets[i], kDTypeOf<T>);
    }
    const float scale = cache_scale(step_, layer_, role == kValue, item_.kv_head);
    char* cached = role != kQuery && row == 0 && item_.writes_cache && is_live
                       ? place_in_cache(role == kValue)
                       : nullptr;

    const auto place = [&](int i) { return step_.qkv.place(head * call_.head_size / 8 + octets[i], token); };
    uint4 chunks[2];
    receive(chunks, set_ + place(0), place(1) - place(0), is_live ? 2 : 0);
    rope::Values x = {unpack_octet(chunks[0], kDTypeOf<T>), unpack_octet(chunks[1], kDTypeOf<T>)};
    if (norm) rope::normalize(x, weights, kDTypeOf<T>, call_.head_size, ceil_log2(kLanes), step_.norm_eps);
    if (turns && is_live) {
      const float* angles = shared().angles[token];
      rope::turn_octets(x, load_octet(angles, octets[0], DType::f32),
                        load_octet(angles, octets[1], DType::f32), false);
    }
    if (!is_live) x[0] = x[1] = {};

    if (role == kQuery) return store_query(x, row, octets, scale);
    using Stored = std::conditional_t<Math::kIsFp8, uint2, uint4>;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int byte = octets[i] * sizeof(Stored);
      char* own = shared().heads.new_rows + Math::Tile::offset((role - kKey) * kItemRows + row, byte / 16) +
                  byte % 16;
      store_in_cache(own, 0, kDTypeOf<Cache>, x[i], scale);
      if (cached) at<Stored>(cached + byte) = at<Stored>(own);
    }
  }

  __device__ char* place_in_cache(bool is_value) const {
    const int64_t offset = shared().cache_offsets[item_.token][is_value];
    if (offset == kNoSlot) return nullptr;
    const int64_t head_stride = is_value ? call_.v.stride[2] : call_.k.stride[2];
    return static_cast<char*>(layer_.caches[is_value]) + offset + item_.kv_head * head_stride * sizeof(Cache);
  }

  __device__ void store_query(const rope::Values& x, int row, const int (&octets)[2], float k_scale) const {
    const float factor = stage_query<T, Math>(shared().heads.queries + row * Math::kQueryPitch, octets,
                                              pack_octet(x[0], kDTypeOf<T>), pack_octet(x[1], kDTypeOf<T>));
    if (octets[0] == 0) shared().score_scales[row] = call_.sm_scale * kLog2E * k_scale * factor;
  }

  // The first warps of a team take turns at its tiles. Its last stage is for their results, and stays held.
  __device__ void attend(TeamRing& ring, int team, int member) const {
    using attention::kTileKeys;
    const int stages = key_stages(step_, item_), keys = attention::uniform(item_.end_key - item_.first_key);
    const int new_keys = attention::uniform(item_.new_keys);
    const SharedAddress queries = shared_address(shared().heads.queries) + Math::query_offset();
    attention::RowRules rules[2];
    for (int j = 0; j < 2; ++j) rules[j].scale = shared().score_scales[2 * quad_lane() + j];
    attention::WarpState<Cache, kHeadSize, 1> state;
#pragma unroll 1
    for (int i = ring.first_of(stages + kTeams), tile = member;; i += kTeams) {
      await(shared().full[ring.stage()], ring.phase());
      SharedAddress k = ring.address() + 2 * tile * kTileBytes, v = k + kTileBytes;
      int count = member < kWarps && tile < kStageTiles ? keys - (i * kStageTiles + tile) * kTileKeys : 0;
      if (i >= stages) {
        k = shared_address(shared().heads.new_rows), v = k + kMostTokens * kRowBytes;
        count = i > stages || member != kWarps - 1 ? 0 : new_keys;
      }
      if (count > 0) {
        float scores[1][4];
        Math::score(k + Math::key_offset(), queries, scores);
        for (attention::RowRules& row : rules) row.see(0, count);
        attention::Logits{0, false}(
            scores, count >= kTileKeys, [&](int j) -> const attention::RowRules& { return rules[j % 2]; },
            quad_id(), [](int j) { return j / 2 * 8; });
        state.weigh(scores);
        Math::accumulate(v + Math::value_offset(), scores, state.out);
      }
      if (i >= stages) break;
      ring.hand_on(state.out[0][Math::kBlocks - 2][0] + state.out[0][Math::kBlocks - 1][0]);
      tile = (tile - kStageTiles) & (kWarps - 1);
    }
    if (member >= kWarps) return;
    state.store(static_cast<Result*>(shared_pointer(ring.address())) + member * kItemRows, item_.rows);
    if (member == 0 && lane_id() == 0) shared().result_stages[team] = ring.stage();
  }

  // A thread takes four columns of a row. Returns a value that follows from all of its loads.
  __device__ float add_up_warps(const TeamRing& ring, float v_scale, int warp) const {
    const uint32_t thread = threadIdx.x;
    const int row = thread / (kHeadSize / 4), column = thread % (kHeadSize / 4) * 4;
    const bool is_live = row < item_.rows && column < call_.head_size;
    uint4* to = pinned(item_.splits > 1 ? split_row(step_, set_, item_.index, row)
                                        : result_chunk(step_, set_, item_, row, column / 8));
    const bool is_idle = attention::uniform(warp * kWarpSize >= item_.rows * (kHeadSize / 4)),
               is_split = attention::uniform(item_.splits > 1);
    sync_math_warps();
    if (is_idle) return 0;
    attention::Partial<> parts[kTeamWarps], total;
#pragma unroll
    for (int first = 0; first < kTeams * kWarps; first += kTeamWarps) {
#pragma unroll
      for (int i = 0; i < kTeamWarps; ++i) {
        const SharedAddress result = ring.address_of(shared().result_stages[(first + i) / kWarps]) +
                                     (i % kWarps * kItemRows + row) * sizeof(Result);
        parts[i].softmax = load_shared<attention::Softmax>(result + offsetof(Result, softmax));
        parts[i].values[0] = load_shared<float4>(result + 4 * column);
      }
      total.add(parts);
    }
    total.values[0] = attention::scaled(total.values[0], v_scale);
    if (item_.is_broken) total.softmax.sum = NAN;
    if (is_split) {
      if (is_live) publish(to + 1 + column / 4, bits_as<uint4>(total.values[0]));
      if (is_live && column == 0)
        publish(to, bits_as<uint4>(float4{total.softmax.reference, total.softmax.sum, 0, 0}));
    } else {
      const uint4 chunk = join_halves(closed<T>(total.values[0], total.softmax.close(1, -INFINITY)));
      if (is_live && thread % 2 == 0) publish(to, arranged(chunk, step_.products[kOut].x.is_shuffled));
    }
    return total.values[0].x;
  }

  const Step& step_;
  const attention::DecodeCall& call_;
  const Layer& layer_;
  uint4* const set_;
  const Item& item_;
};

// The splits of a context take turns at the chunks of its result. Neighbouring lanes share a chunk, and take
// turns at the splits.
template <class T>
__device__ inline void merge_splits(const Step& step, uint4* set, const Item& item, int splits, int warp) {
  const int lane_bits = min(5, 32 - __clz(splits - 1)), lanes = 1 << lane_bits;
  const uint32_t thread = threadIdx.x, row_bits = step.padded_head_size > 64 ? 4 : 3;
  if (attention::uniform(item.split + (warp * kWarpSize >> lane_bits) * splits >= item.rows << row_bits))
    return;
  const int task = item.split + (thread >> lane_bits) * splits, row = task >> row_bits,
            octet = task - (row << row_bits);
  const bool is_live = row < item.rows && 8 * octet < step.attention.head_size;
  uint4* to = pinned(result_chunk(step, set, item, row, octet));
  attention::Partial<2> total;
#pragma unroll 1
  for (int first = 0; first < splits; first += lanes) {
    const int split = first + (thread & (lanes - 1));
    const bool exists = is_live && split < splits;
    const uint4* from = split_row(step, set, item.index - item.split + split, row);
    uint4 chunks[3] = {};
    for (uint4& chunk : chunks) chunk.x = exists ? kMissing : 0;
    poll(chunks, [&](int i) { return from + (i == 0 ? 0 : 2 * octet + i); });
    const attention::Partial<2> part[] = {{{bits_as<float>(chunks[0].x), bits_as<float>(chunks[0].y)},
                                           {bits_as<float4>(chunks[1]), bits_as<float4>(chunks[2])}}};
    if (exists) total.add(part);
  }
  float reference = total.softmax.reference;
#pragma unroll 1
  for (int bit = 1; bit < lanes; bit *= 2)
    reference = fmaxf(reference, __shfl_xor_sync(kAllLanes, reference, bit));
  const float kept = total.softmax.move_to(reference);
  for (float4& four : total.values) four = attention::scaled(four, kept);
#pragma unroll 1
  for (int bit = 1; bit < lanes; bit *= 2) {
    const auto add = [&](float& x) { x += __shfl_xor_sync(kAllLanes, x, bit); };
    add(total.softmax.sum);
    for (float4& four : total.values) add(four.x), add(four.y), add(four.z), add(four.w);
  }
  const float factor = total.softmax.close(1, -INFINITY);
  const uint2 low = closed<T>(total.values[0], factor), high = closed<T>(total.values[1], factor);
  if (is_live && (thread & (lanes - 1)) == 0)
    publish(to, arranged({low.x, low.y, high.x, high.y}, step.products[kOut].x.is_shuffled));
}

// A block finishes all of its items before it waits for those of another.
template <class T>
__device__ inline void attend(const Step& step, const Layer& layer, uint4* set, TeamRing& ring, int warp) {
  for_each_item([&](const Item& item) {
    const auto with_cache = [&](auto tag) {
      using Cache = typename decltype(tag)::Type;
      step.padded_head_size == 64 ? Attention<T, Cache, 64>(step, layer, set, item).run(ring, warp)
                                  : Attention<T, Cache, 128>(step, layer, set, item).run(ring, warp);
    };
    is_fp8(step.attention.k.dtype) ? with_cache(gemv::Tag<e4m3>()) : with_cache(gemv::Tag<T>());
  });
  for_each_item([&](const Item& item) {
    if (const int splits = attention::uniform(item.splits); splits > 1)
      merge_splits<T>(step, set, item, splits, warp);
  });
}

}  // namespace decodeops::layers
