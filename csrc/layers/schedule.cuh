// Shares attention out among the blocks. All layers have the same lengths, so this happens once.
#pragma once

#include "attention/result.cuh"
#include "device/cache.cuh"
#include "layers/block.cuh"

namespace decodeops::layers {

// What one token sees. A token that no request owns sees nothing.
struct Sight {
  int first_key = 0, old_keys = 0, new_keys = 0;
  int request = 0, first_entry = 0;
  bool is_broken = false;
};

// By a whole warp, with a lane for each token.
__device__ inline Sight sight_of_lane(const attention::DecodeCall& call) {
  attention::Request own = {};
  if (lane_id() < call.requests) own = attention::load_request(call, lane_id());
  Sight sight;
  bool is_owned = false;
#pragma unroll 1
  for (int request = 0; request < call.requests; ++request) {
    const int q_token = lane_id() - from_lane(own.q_begin, request), q_len = from_lane(own.q_len, request);
    const int prefix = from_lane(own.prefix, request), entry = from_lane(own.first_entry, request);
    const bool is_broken = from_lane(own.is_broken, request);
    if (uint32_t(q_token) >= uint32_t(q_len)) continue;
    const int end = prefix + q_token + 1, first = max(0, end - call.window), first_new = max(first, prefix);
    sight = {first, first_new - first, max(0, end - first_new), request, entry, is_broken}, is_owned = true;
  }
  if (!is_owned && lane_id() < call.tokens)
    sight.is_broken = attention::search_owner(call, lane_id()) == attention::Owner::bad;
  return sight;
}

// By a whole warp: a token's row of the rotary table, and its place in the caches.
__device__ inline void look_up_token(const Step& step, int token) {
  const rope::Rotation& rotation = step.rotation;
  const attention::DecodeCall& call = step.attention;
  const uint32_t position = load_index(rotation.positions, token);
  if (lane_id() < 2) {
    CacheWrite write;
    write.page_count = call.table.page_count, write.page_size = call.table.page_size;
    const Rows<3> cache = lane_id() ? call.v : call.k;
    const char* row = cache_row(write, cache, load_wide_index(step.slots, token), 0);
    shared().cache_offsets[token][lane_id()] = row ? row - static_cast<char*>(cache.data) : kNoSlot;
  }
  if (8 * lane_id() >= rotation.width) return;
  Octet angles = {{NAN, NAN, NAN, NAN, NAN, NAN, NAN, NAN}};
  if (position < uint32_t(rotation.max_positions))
    angles = load_octet(row_at(rotation.cos_sin, position), lane_id(), rotation.cos_sin.dtype);
  store_octet(shared().angles[token], lane_id(), DType::f32, angles);
}

// By a whole warp. Every context is cut into spans of the least length that leaves no block too many items.
__device__ inline void schedule_attention(const Step& step) {
  const attention::DecodeCall& call = step.attention;
  const int lane = lane_id(), blocks = gridDim.y, token_items = call.kv_heads * step.bands;
  const Sight own = sight_of_lane(call);
  const int tiles = ceil_div(own.old_keys, attention::kTileKeys);
  const auto splits_under = [&](int span) { return lane < step.tokens ? max(1, ceil_div(tiles, span)) : 0; };
  int span = max(1, int(__reduce_max_sync(kAllLanes, tiles)));
  if (span * attention::kTileKeys > step.whole_keys) {
    const uint32_t room = step.waves * blocks / token_items;
#pragma unroll 1
    for (int least = step.least_span / attention::kTileKeys; least < span;) {
      const int middle = (least + span) / 2;
      __reduce_add_sync(kAllLanes, splits_under(middle)) <= room ? span = middle : least = middle + 1;
    }
  }

  // The last blocks have the fewest weights, so they come first.
  Item item = {};
  const int index = lane * blocks + blocks - 1 - block_id(), own_splits = splits_under(span);
#pragma unroll 1
  for (int token = 0, first_index = 0; token < step.tokens; ++token) {
    const int splits = from_lane(own_splits, token), number = index - first_index;
    const Sight sight = {from_lane(own.first_key, token),   from_lane(own.old_keys, token),
                         from_lane(own.new_keys, token),    from_lane(own.request, token),
                         from_lane(own.first_entry, token), from_lane<int>(own.is_broken, token) != 0};
    first_index += splits * token_items;
    if (number < 0 || index >= first_index) continue;
    const int split = number % splits, kv_head = number / splits / step.bands,
              first_row = number / splits % step.bands * kItemRows;
    const int keys = ceil_div(ceil_div(sight.old_keys, attention::kTileKeys), splits) * attention::kTileKeys;
    const auto key_at = [&](int part) {
      return sight.first_key + static_cast<int>(min(int64_t{part} * keys, int64_t{sight.old_keys}));
    };
    const bool is_last = split == splits - 1;
    item = {token,
            kv_head,
            kv_head * call.group.value + first_row,
            min(kItemRows, call.group.value - first_row),
            key_at(split),
            key_at(split + 1),
            sight.request * call.table.row_stride + sight.first_entry,
            is_last ? sight.new_keys : 0,
            split,
            splits,
            index,
            is_last && first_row == 0,
            sight.is_broken};
  }
  if (lane <= kMostItems) shared().items[lane] = item;
  shared().scheduled.arrive();
}

}  // namespace decodeops::layers
