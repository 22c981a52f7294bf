// A producer warp fills its team's stages with weights, keys and values. Only the choice of experts makes it
// wait for a result, so it runs a whole ring ahead, across products and layers.
#pragma once

#include "attention/row_finder.cuh"
#include "layers/routing.cuh"

namespace decodeops::layers {

// A lane's share of the scales, or the zero points, of one tile after another. It lays them out as a
// GroupWindow does, but for just 16 rows, since a stage leaves a warp time for few instructions.
class SideStream {
 public:
  // For the item's tiles, with `data` in the place of the array's own. Two lanes share a row.
  __device__ SideStream(const gemv::Call& call, const gemv::SideArray& array, const void* data,
                        const gemv::WorkItem& item)
      : array_(array) {
    const int row = lane_id() / 2;
    first_ =
        gemv::GroupWindow::first_entry(call, {0, item, 0, 0}, array, call.row_of_quad(row % 8, row / 8)) +
        (static_cast<const char*>(data) - array.data);
    to_ = kScalesOffset + array.offset + row * array.pitch;
  }

  // `rows` counts the matrix's rows from the first tile to this one, and `place` is where the row's address
  // goes.
  __device__ void request(SharedAddress stage, int expert, int rows, int first_group, uint32_t place,
                          int first_piece) const {
    const int skipped = first_group << array_.entry_shift, left = array_.row_bytes - skipped;
    const char* from = first_ + (expert * array_.matrix_stride + rows * array_.row_stride + skipped);
    const int offset = reinterpret_cast<uintptr_t>(from) % 16;
    store_shared(stage + place, stage + to_ + offset - skipped);
    const auto copy = [&](int piece) {
      const int byte = piece - offset;
      if (piece < array_.window_row_bytes)
        copy_some_async(stage + to_ + piece, from + byte, max(0, min(16, left - byte)));
    };
    copy(first_piece);
#pragma unroll 1
    for (int pieces = 32; __builtin_expect(pieces < array_.window_row_bytes, false); pieces += 32)
      copy(pieces + first_piece);
  }

 private:
  const gemv::SideArray& array_;
  const char* first_;
  uint32_t to_;
};

class Producer {
 public:
  __device__ Producer(const Step& step, int team) : step_(step), ring_(step, team) {}

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (int layer = 0; layer < step_.layer_count; ++layer) {
#pragma unroll 1
      for (int name = 0; name < kProducts; name = step_.product_after(name)) {
        if (name == kOut) for_each_item([&](const Item& item) { stream_keys(step_.layers[layer], item); });
        for_each_sweep(step_.products[name], [&](const Sweep& sweep) { stream_weights(layer, name, sweep); });
      }
    }
  }

 private:
  // Waits until the stage is empty. Polls queue behind the block's copies, so it also waits for one of the
  // team's earlier stages to land.
  __device__ SharedAddress acquire(int in_flight = kStagesInFlight) const {
    const int earlier = ring_.stage() - in_flight, wraps = earlier < 0;
    Barrier &empty = shared().empty[ring_.stage()], &landed = shared().full[earlier + wraps * step_.stages];
    wait_until(
        [&] { return has_ended(empty, ring_.phase() ^ 1) & has_ended(landed, ring_.phase() ^ wraps); });
    return ring_.address();
  }

  __device__ void commit(int bulk_bytes) {
    Barrier& full = shared().full[ring_.stage()];
    arrive_after_copies(full);
    arrive_expecting(full, bulk_bytes / kWarpSize);
    ring_.advance();
  }

  __device__ __forceinline__ void stream_weights(int layer, int name, const Sweep& sweep) {
    const Product& product = step_.products[name];
    const Matrix& matrix = step_.layers[layer].matrices[name];
    const gemv::Call& call = product.call;
    if (sweep.tiles * product.segments == 1 && !ring_.is_next())
      return void(ring_.first_of(1));  // And polls nothing
    const int64_t stride = call.weight.stride[1];
    const auto* weight = static_cast<const uint8_t*>(matrix.weight);
    const gemv::WorkItem item = {0, 0, kTileRows, 0, 0, 0, 0, 0};
    const auto for_each_stage = [&](auto request_scales) {
      if (product.is_routed) await_choices(layer);  // As late as can be
      if (product.is_joined) return stream_joined(product, weight, sweep.first_tile, request_scales);
      const int all = sweep.tiles * product.segments;
#pragma unroll 1
      for (int left = all - ring_.first_of(all), i = all - left, first_segment = 0; left > 0;
           left -= kTeams, i += kTeams) {
        if (i >= 2 * sweep.tiles) i -= 2 * sweep.tiles, first_segment += 2;
        const int shift = pass_shift(product, first_segment), segment = first_segment + (i & shift);
        int tile = sweep.first_tile + (i >> shift) * product.tile_step, expert = 0;
        if (product.is_routed) {
          const MatrixTile place = locate(step_, product, sweep, i >> shift);
          tile = place.tile, expert = attention::uniform(expert_of(step_, place.pair));
        }
        const int rows = tile * product.tile_stride,
                  bytes = min(kSegmentBytes, product.row_bytes - segment * kSegmentBytes);
        const SharedAddress stage = acquire(all - left < product.early_stages ? kTeams : kStagesInFlight);
        request_rows(stage,
                     weight + (expert * call.weight.stride[0] + rows * stride + segment * kSegmentBytes),
                     stride, product.lower_rows, bytes);
        request_scales(stage, expert, tile, segment * product.segment_k_tiles);
        commit(kTileRows * bytes);
      }
    };

    if (product.scale_kind == gemv::ScaleKind::groups) {
      const SideStream scales(call, call.scales, matrix.scales, item),
          zeros(call, call.zeros, matrix.zeros, item);
      const uint32_t lane = lane_id(), place = kPlacesOffset + lane / 2 % 8 * 16 + lane / 16 * 4;
      for_each_stage([&](SharedAddress stage, int expert, int tile, int first_k_tile) {
        const int rows = tile * product.tile_stride,
                  group = call.group.divide(first_k_tile * gemv::kTileInputs);
        scales.request(stage, expert, rows, group, place, lane % 2 * 16);
        if (call.has(gemv::kZeros)) zeros.request(stage, expert, rows, group, place + 8, lane % 2 * 16);
      });
    } else {
      gemv::Call own = call;
      enter_layer(own, matrix);
      const int lane = lane_id();
      for_each_stage([&](SharedAddress stage, int expert, int tile, int first_k_tile) {
        gemv::WorkItem moved = item;
        moved.matrix = expert, moved.first_row += tile * kTileRows;
        const int k_tile = first_k_tile + lane / 2;
        if (call.has(gemv::kBlockScales) && lane / 2 < product.segment_k_tiles &&
            k_tile * gemv::kTileInputs < call.k)
          gemv::BlockScales::request_block(own, {stage + kScalesOffset, moved, first_k_tile, 0}, k_tile, 0,
                                           lane % 2);
      });
    }
  }

  template <class RequestScales>
  __device__ __forceinline__ void stream_joined(const Product& product, const uint8_t* weight, int tile,
                                                RequestScales request_scales) {
    weight += tile * kTileRows * product.call.weight.stride[1];
#pragma unroll 1
    for (int segment = ring_.first_of(product.segments); segment < product.segments; segment += kTeams) {
      const int turn = product.row_segments.divide(segment),
                in_row = segment - turn * product.row_segments.value;
      const int first = turn << product.halves_shift,
                halves = min(1 + product.halves_shift, product.joined_pairs - first);
      const int bytes = min(kSegmentBytes, product.row_bytes - in_row * kSegmentBytes);
      const SharedAddress stage = acquire();
#pragma unroll 1
      for (int half = 0; half < halves; ++half) {
        const int expert = attention::uniform(expert_of(step_, first + half));
        request_rows(stage + half * (kSegmentBytes / 2),
                     weight + (expert * product.call.weight.stride[0] + in_row * kSegmentBytes),
                     product.call.weight.stride[1], product.lower_rows, bytes);
        request_scales(stage + half * product.side_bytes, expert, tile, in_row * product.segment_k_tiles);
      }
      commit(halves * kTileRows * bytes);
    }
  }

  __device__ __forceinline__ void request_rows(SharedAddress stage, const uint8_t* from, int64_t stride,
                                               int lower_rows, int bytes) {
    Barrier& full = shared().full[ring_.stage()];
    if (is_elected()) {
#pragma unroll
      for (int row = 0; row < kTileRows / 2; ++row, from += stride) {
        bulk_load(stage + row * kRowPitch, from, bytes, full);
        bulk_load(stage + (row + kTileRows / 2) * kRowPitch, from + lower_rows * stride, bytes, full);
      }
    }
  }

  __device__ __forceinline__ void stream_keys(const Layer& layer, const Item& item) {
    const int row_bytes = step_.padded_head_size * bytes_of(step_.attention.k.dtype);
    row_bytes == 256   ? stream_keys<256>(layer, item)
    : row_bytes == 128 ? stream_keys<128>(layer, item)
                       : stream_keys<64>(layer, item);
  }

  // Lanes 0 to 15 find a tile's rows of K, and the others those of V.
  template <int kRowBytes>
  __device__ __forceinline__ void stream_keys(const Layer& layer, const Item& item) {
    using namespace attention;
    constexpr int kTiles = key_tiles_per_stage(kRowBytes), kTileBytes = kTileKeys * kRowBytes;
    const DecodeCall& call = step_.attention;
    const bool finds_values = lane_id() >= kTileKeys;
    Rows<3> rows = finds_values ? call.v : call.k;
    rows.data = finds_values ? layer.caches[1] : layer.caches[0];
    const int element_bytes = bytes_of(call.k.dtype), stages = key_stages(step_, item) + kTeams;
    const HeadCache cache(rows, item.kv_head, element_bytes);
    const Indices entries = skip_indices(call.table.pages, item.first_entry);
    const RowCopier<kRowBytes> copier;
    const int first = ring_.first_of(stages), end_key = attention::uniform(item.end_key),
              own_key = lane_id() % kTileKeys;
    int first_key = attention::uniform(item.first_key) + first * kTiles * kTileKeys;
    PendingIndex pages[kTiles];  // They are looked up a stage ahead
    const auto look_up = [&](int tile, int key) {
      if (key < end_key) pages[tile].fetch(entries, call.page_size.divide(key));
    };
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) look_up(tile, first_key + tile * kTileKeys + own_key);
#pragma unroll 1
    for (int i = first; i < stages; i += kTeams, first_key += kTeams * kTiles * kTileKeys) {
      // stream_async() must not see that this is the same in all lanes.
      const SharedAddress stage = from_lane(acquire() + lane_id(), lane_id()) - lane_id();
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        if (first_key + tile * kTileKeys >= end_key) break;
        const int key = first_key + tile * kTileKeys + own_key;
        const KeySlot slot = {uint32_t(pages[tile].get()),
                              uint32_t(key - call.page_size.divide(key) * call.page_size.value),
                              key < end_key};
        const uint64_t row = cache.row(call, slot, &kZeroRow);
        look_up(tile, key + kTeams * kTiles * kTileKeys);
#pragma unroll
        for (int half = 0; half < 2; ++half)
          copier.copy(stage + (2 * tile + half) * kTileBytes, row, half * kTileKeys,
                      call.head_size * element_bytes);
      }
      commit(0);
    }
  }

  const Step& step_;
  TeamRing ring_;
};

}  // namespace decodeops::layers
