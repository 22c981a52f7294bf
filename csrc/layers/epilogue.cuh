// An epilogue warp adds up the math warps' sums, and publishes a tile's results. A lane has four rows of one
// column, and a quad the whole tile. A lone warp needs several cycles for each instruction, so every kind of
// result has code of its own, and addresses are worked out while the sums are on their way.
//
// RMSNorm would need all of its input before a product could start. So its weight goes on the values as they
// are published, and its factor on the next product's sums, from squares that travel beside them.
#pragma once

#include "gemv/epilogue.cuh"
#include "layers/multiply.cuh"
#include "layers/routing.cuh"

namespace decodeops::layers {

template <class T>
class Epilogue {
  using Values = float[4];

 public:
  __device__ Epilogue(const Step& step, int warp) : step_(step), ring_(step, 0), warp_(warp) {}

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (layer_ = 0;; ++layer_) {
      set_ = step_.set_of(layer_);
      if (layer_ == 0 || step_.has_experts()) open_layer();
      if (layer_ == step_.layer_count) return;
      finish_qkv();
      clear_exchanges();
      release_attention();
#pragma unroll 1
      for (int name = kOut; name < kProducts; name += kDown - kOut) {
        if (name == kDown) {
          if (step_.has_experts()) finish_router();
          finish_gate_up();
        }
        name == kDown&& step_.has_experts() ? finish_experts() : finish_residual(name);
      }
    }
  }

 private:
  __device__ static int first_row(int tile) { return tile * kTileRows + 4 * quad_lane(); }
  __device__ static void sync_epilogue_warps() { sync_group(2, kEpilogueWarps * kWarpSize); }
  __device__ static uint2 rounded(const Values& x) { return {pack<T>(x[0], x[1]), pack<T>(x[2], x[3])}; }
  __device__ static uint4 as_chunk(const Values& x) { return bits_as<uint4>(float4{x[0], x[1], x[2], x[3]}); }

  __device__ static void unpack_four(Values& x, uint2 pairs) {
    const float2 low = unpack<T>(pairs.x), high = unpack<T>(pairs.y);
    x[0] = low.x, x[1] = low.y, x[2] = high.x, x[3] = high.y;
  }

  // The products.

  // A factor on the sums, and one on their bias.
  struct Factors {
    float of_sums = 1, of_bias = 1;
  };

  // For each of this warp's tiles, prepare(tile, column, is_live) comes before the sums, and returns what
  // takes them. A warp without tiles must read no exchange: nobody would wait for it, so it could fall behind
  // and find that cleared.
  template <bool kMayGather = true, class FindFactors, class Prepare>
  __device__ void for_each_tile(int name, const Sweep& sweep, FindFactors find_factors, Prepare prepare) {
    const Product& product = step_.products[name];
    gemv::Call call = product.call;
    enter_layer(call, step_.layers[layer_].matrices[name]);
    call.routing.input_scales.data = nullptr;
    if (warp_ >= sweep.tiles) {
#pragma unroll 1
      for (int left = product.segments; left > 0; --left) ring_.advance();
      return sync_epilogue_warps();
    }
    const bool has_affine = call.has(gemv::kAffine);
    const int expert =
        has_affine && name >= kGateUp && product.is_routed ? choices_.expert(step_, layer_, sweep.pair) : 0;
    const SharedAddress sums = pinned(sums_at(0, 0, quad_id()) + 16 * quad_lane());
    // A lone column's sums are in every quad. So the quads can each keep a tile, and finish them all at once.
    const bool gathers = kMayGather && product.columns == 1 && !has_affine;
    const int column = gathers ? 0 : quad_id(), last_segment = (product.segments - 1) & ~1;
    const bool has_column = column < product.columns;
    const SharedAddress totals =
        pinned(shared_address(dynamic_shared()) + step_.totals_offset + 64 * column + 16 * quad_lane());
    Factors factors;

    // The first tiles to be finished are prepared before the earlier passes, which leave every tile a total.
#pragma unroll 1
    for (int next = warp_, own = warp_, segment = 0; next < sweep.tiles;
         next += (gathers ? 8 : 1) * kEpilogueWarps) {
      const int kept = next + (gathers ? quad_id() * kEpilogueWarps : 0);
      gemv::PendingAffine pending;  // Lanes take turns at the rows
      if (has_affine) pending = {call, expert, (sweep.first_tile + next) * kTileRows + lane_id() % kTileRows};
      const auto take = prepare(sweep.first_tile + kept, column, has_column && kept < sweep.tiles);
      if (next == warp_) factors = find_factors();
      Values values = {};
#pragma unroll 1
      for (int left = gathers ? min(8, (sweep.tiles - next + 1) / kEpilogueWarps) : 1; left > 0;) {
        const int stages = min(2, product.segments - segment);
        const SharedAddress total = totals + own * 64 * product.columns;
        if (own > 0) ring_.advance(stages);  // Those of the other warp
        const float4 earlier = segment > 0 && has_column ? load_shared<float4>(total) : float4{};
        Values sum = {earlier.x, earlier.y, earlier.z, earlier.w};
#pragma unroll 1
        for (int i = 0; i < stages; ++i) add_stage(sum, sums);
        if (segment < last_segment && quad_id() < product.columns) store_shared(total, as_chunk(sum));
        for (int i = 0; i < 4; ++i) values[i] = !kMayGather || own == kept ? sum[i] : values[i];
        left -= segment == last_segment, own += kEpilogueWarps;
        if (own == sweep.tiles) ring_.advance(stages);
        if (own >= sweep.tiles) own = warp_, segment += 2, __syncwarp();
      }
      if (has_affine) {
        const gemv::Affine of_row = pending.get(call);
        for (int i = 0; i < 4; ++i) {
          values[i] = gemv::Affine{from_lane(of_row.scale, first_row(0) + i) * factors.of_sums,
                                   from_lane(of_row.bias, first_row(0) + i) * factors.of_bias}(values[i]);
        }
      } else {
        for (float& value : values) value *= call.output_scale * factors.of_sums;
      }
      take(values);
    }
    sync_epilogue_warps();  // Or a warp that has passed many stages could take an old phase for its own
  }

  __device__ void add_stage(Values& values, uint32_t sums) {
    const SharedAddress first = ring_.address() + sums;
    await(shared().used[ring_.stage()], ring_.phase());
    float4 parts[kTeamWarps];
#pragma unroll
    for (int member = 0; member < kTeamWarps; ++member)
      parts[member] = load_shared<float4>(sums_at(first, member, 0));
    ring_.arrive(shared().empty);
    for (const float4& part : parts) gemv::add_quad(values, 0, part);
  }

  __device__ void finish_qkv() {
    for_each_sweep(step_.products[kQkv], [&](const Sweep& sweep) {
      for_each_tile(
          kQkv, sweep, [&] { return Factors{norm_factor(0)}; },
          [&](int tile, int column, bool is_live) {
            uint4* to = pinned(set_ + step_.qkv.place(first_row(tile) / 8u, column));
            const bool publishes = is_live && lane_id() % 2 == 0;
            return [=](const Values& x) {
              const uint4 chunk = join_halves(rounded(x));
              if (publishes) publish(to, chunk);
            };
          });
    });
  }

  __device__ static auto publisher_of_floats(uint4* to, bool publishes) {
    return [to = pinned(to), publishes](const Values& x) {
      if (publishes) publish(to, as_chunk(x));
    };
  }

  __device__ void finish_router() {
    for_each_sweep(step_.products[kRouter], [&](const Sweep& sweep) {
      for_each_tile<false>(
          kRouter, sweep, [&] { return Factors{norm_factor(1)}; },
          [&](int tile, int column, bool is_live) {
            const int logit = column * step_.routing.experts + first_row(tile);
            return publisher_of_floats(set_ + step_.logits_offset + logit / 4u, is_live);
          });
    });
  }

  __device__ void finish_gate_up() {
    const Product& product = step_.products[kGateUp];
    const Vector& inner = step_.products[kDown].x;
    for_each_sweep(product, [&](const Sweep& sweep) {
      const auto find_factors = [&] {
        const float factor = norm_factor(1);
        return Factors{product.is_routed ? from_lane(factor, 4 * step_.top_k.divide(sweep.pair)) : factor};
      };
      for_each_tile(kGateUp, sweep, find_factors, [&](int tile, int column, bool is_live) {
        uint4* to = pinned(set_ + inner.place(tile, sweep.pair + column));
        const bool publishes = is_live && quad_lane() == 0, is_shuffled = inner.is_shuffled;
        return [=](const Values& x) {
          const uint4 chunk =
              join_quarters(pack<T>(__fmul_rn(silu(x[0]), x[1]), __fmul_rn(silu(x[2]), x[3])), 1);
          if (publishes) publish(to, arranged(chunk, is_shuffled));
        };
      });
    });
  }

  __device__ uint4* expert_results(uint4* set, int pair, int tile) const {
    return set + step_.experts_offset + (pair * step_.hidden + first_row(tile)) / 4u;
  }

  __device__ void finish_experts() {
    for_each_sweep(step_.products[kDown], [&](const Sweep& sweep) {
      const auto find_factors = [&] {
        choices_.expert(step_, layer_, sweep.pair);
        const float weight = choices_.weight(step_, sweep.pair);
        return Factors{weight, weight};
      };
      for_each_tile(kDown, sweep, find_factors, [&](int tile, int, bool is_live) {
        return publisher_of_floats(expert_results(set_, sweep.pair, tile), is_live);
      });
    });
  }

  __device__ void finish_residual(int name) {
    for_each_sweep(step_.products[kOut], [&](const Sweep& sweep) {
      for_each_tile<false>(
          name, sweep, [] { return Factors(); },
          [&](int tile, int, bool) {
            return adder_to_residual(layer_ + (name == kDown), name == kOut, tile, tile - sweep.first_tile);
          });
    });
  }

  // The residual stream. A block has the same rows of it throughout, and keeps them.

  __device__ static SharedAddress residual(int own_tile) {
    return shared_address(&shared() + 1) + (own_tile * kWarpSize + lane_id()) * 8;
  }

  __device__ float guard(int layer, bool before_mlp) const {
    return kIsHalf<T> ? step_.norm_guards[2 * layer + before_mlp] : 1;
  }

  // It passes the sum on to one of a layer's norms, or after the last layer to x.
  __device__ auto adder_to_residual(int layer, bool before_mlp, int tile, int own_tile) const {
    const int token = quad_id(), chunk = first_row(tile) / 8u;
    const bool is_last = layer == step_.layer_count, is_live = token < step_.tokens;
    const SharedAddress kept = residual(own_tile);
    const uint2 addend_pairs = load_shared<uint2>(kept);
    const uint2 weight_pairs =
        is_last ? uint2{}
                : at<uint2>(static_cast<const T*>(step_.layers[layer].norms[before_mlp]) + first_row(tile));
    const float norm_guard = is_last ? 1 : guard(layer, before_mlp);

    uint4* set = step_.set_of(layer);
    const Vector& x = step_.products[before_mlp ? kGateUp : kQkv].x;
    uint4* to = pinned(set + x.place(chunk, token));
    uint4* squares_to =
        pinned(set + step_.squares_offsets[before_mlp] + token / 4u * step_.products[kOut].all_tiles + tile);
    const bool is_shuffled = x.is_shuffled, has_router = before_mlp && step_.has_experts();
    const bool has_chunk = is_live && lane_id() % 2 == 0, has_squares = is_live && lane_id() % 16 == 0;
    return [=, &step = step_](Values& values) {
      Values addend, weights;
      unpack_four(addend, addend_pairs), unpack_four(weights, weight_pairs);
      for (int i = 0; i < 4; ++i) values[i] = __fadd_rn(values[i], addend[i]);
      const uint2 sum = rounded(values);
      if (__builtin_expect(is_last, false)) {
        if (is_live) at<uint2>(typed_row_at<DType::f16>(step.x, token) + 2 * first_row(tile)) = sum;
        return;
      }
      unpack_four(values, sum);
      float squares = 0;
      for (int i = 0; i < 4; ++i)
        squares = fmaf(values[i], values[i], squares), values[i] *= weights[i] * norm_guard;
      const uint4 weighted = join_halves(rounded(values));
      if (has_chunk) publish(to, arranged(weighted, is_shuffled));
      const uint4 of_four_tokens = join_quarters(bits_as<uint32_t>(sum_lanes<1, 4>(squares)), 4);
      if (has_squares) publish(squares_to, of_four_tokens);
      const Vector& router_x = step.products[kRouter].x;
      if (has_router && has_chunk)
        publish(set + router_x.place(chunk, token), arranged(weighted, router_x.is_shuffled));
      store_shared(kept, sum);
    };
  }

  // The input of a layer that no product's epilogue makes: x, or the sum of the experts of the layer before.
  __device__ void open_layer() const {
    for_each_sweep(step_.products[kOut], [&](const Sweep& sweep) {
#pragma unroll 1
      for (int own = warp_; own < sweep.tiles; own += kEpilogueWarps) {
        const int tile = sweep.first_tile + own, token = quad_id(), top_k = step_.top_k.value;
        if (layer_ == 0)
          store_shared(residual(own),
                       at<uint2>(row_at(step_.x, min(token, step_.tokens - 1)) + 2 * first_row(tile)));
        const auto add = adder_to_residual(layer_, false, tile, own);
        Values values = {};
#pragma unroll 1
        for (int choice = 0; layer_ > 0 && choice < top_k; choice += 8) {
          uint4 parts[8];
          receive(parts, expert_results(step_.set_of(layer_ - 1), token * top_k + choice, tile),
                  step_.hidden >> 2, token < step_.tokens ? top_k - choice : 0);
          for (const uint4& part : parts) gemv::add_quad(values, 0, bits_as<float4>(part));
        }
        add(values);
      }
    });
  }

  // Of the quad's token, or of the last one. Each tile's squares are a chunk for every four tokens.
  __device__ float norm_factor(bool before_mlp) {
    if (known_norm_ == 2 * layer_ + before_mlp) return norm_factor_;
    known_norm_ = 2 * layer_ + before_mlp;
    const int tiles = step_.products[kOut].all_tiles, lane = lane_id();
    const float undone_guard = guard(layer_, before_mlp);
    const uint4* from = set_ + step_.squares_offsets[before_mlp] + lane;
    float own = 0;
#pragma unroll 1
    for (int first_token = 0; first_token < step_.tokens; first_token += 4, from += tiles) {
      Values sums = {};
#pragma unroll 1
      for (int tile = 0; tile < tiles; tile += 8 * kWarpSize) {
        uint4 parts[8];
        receive(parts, from + tile, kWarpSize, (tiles - tile - lane + kWarpSize - 1) >> 5);
        for (const uint4& part : parts) gemv::add_quad(sums, 0, bits_as<float4>(part));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float sum = sum_lanes(sums[i]);
        if (min(lane / 4, step_.tokens - 1) == first_token + i) own = sum;
      }
    }
    return norm_factor_ = __fdividef(rsqrtf(__fdividef(own, step_.hidden) + step_.norm_eps), undone_guard);
  }

  // The rest.

  // Once all squares of this layer's input have come, nobody reads the set of the layer before any more. Its
  // next use is two layers on, and follows from what this warp publishes after the fence.
  __device__ void clear_exchanges() {
    const Product& out = step_.products[kOut];
    if (warp_ > 0 || block_id() * out.block_tiles >= out.all_tiles || layer_ == 0 ||
        layer_ + 2 >= step_.layer_count)
      return;
    norm_factor(0);
    uint4* set = step_.set_of(layer_ + 2);
#pragma unroll 1
    for (int i = block_id() * kWarpSize + lane_id(); i < step_.set_chunks; i += step_.clearing_threads)
      store_relaxed(set + i, {kMissing, kMissing, kMissing, kMissing});
    fence_grid();
    __syncwarp();
  }

  // By the warp that has nothing to clear.
  __device__ void release_attention() {
    for_each_item([&](const Item& item) {
#pragma unroll 1
      for (int left = key_stages(step_, item) + kTeams; left > 0; --left) {
        if (warp_ > 0) await(shared().used[ring_.stage()], ring_.phase());
        warp_ > 0 ? ring_.arrive(shared().empty) : ring_.advance();
      }
    });
    sync_epilogue_warps();
  }

  const Step& step_;
  Ring<1> ring_;
  const int warp_;
  int layer_ = 0;
  uint4* set_ = nullptr;
  int known_norm_ = -1;
  float norm_factor_ = 0;
  Choices choices_;
};

}  // namespace decodeops::layers
