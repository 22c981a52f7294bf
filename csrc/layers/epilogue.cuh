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
  static constexpr int kQuads = kWarpSize / 4, kTilesBeforeFactor = 3;
  enum Norm { kAttentionNorm, kMlpNorm, kNoNorm };

 public:
  __device__ Epilogue(const Step& step, int warp) : step_(step), ring_(step, 0), warp_(warp) {}

  __device__ __forceinline__ void run() {
    publish_input();
#pragma unroll 1
    for (; layer_ < step_.layer_count; ++layer_) {
      set_ = step_.set_of(layer_);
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
  __device__ static uint2 rounded(const Values& x) { return {pack<T>(x[0], x[1]), pack<T>(x[2], x[3])}; }
  __device__ static uint4 as_chunk(const Values& x) { return bits_as<uint4>(float4{x[0], x[1], x[2], x[3]}); }

  __device__ static void unpack_four(Values& x, uint2 pairs) {
    const float2 low = unpack<T>(pairs.x), high = unpack<T>(pairs.y);
    x[0] = low.x, x[1] = low.y, x[2] = high.x, x[3] = high.y;
  }

  // A warp that has passed many stages could take an old phase for its own. So before a task's first stage it
  // waits until the other warp has ended the task before.
  __device__ void begin_task() { await(shared().task_ended, task_phase_), task_phase_ ^= 1; }
  __device__ static void end_task() { shared().task_ended.arrive(); }

  // The products.

  __device__ gemv::Call call_of(int name) const {
    gemv::Call call = step_.products[name].call;
    enter_layer(call, step_.layers[layer_].matrices[name]);
    call.routing.input_scales.data = nullptr;
    return call;
  }

  __device__ void skip_tile(const Product& product) {
#pragma unroll 1
    for (int left = product.segments; left > 0; --left) ring_.advance();
  }

  // For each of this warp's tiles, prepare(place, column, is_live) comes before the sums, and returns what
  // takes them. A warp may read an exchange only if another waits for it. Or it could fall behind, and find
  // that cleared.
  template <bool kMayGather = true, class Prepare>
  __device__ void for_each_tile(int name, const Sweep& sweep, Norm norm, Prepare prepare) {
    const Product& product = step_.products[name];
    const gemv::Call call = call_of(name);
    if (warp_ >= sweep.tiles) return share_factors(norm), begin_task(), skip_tile(product), end_task();
    const bool has_affine = call.has(gemv::kAffine);
    const bool is_routed = name == kGateUp && product.is_routed;
    if (has_affine && is_routed) await_choices(layer_);
    const SharedAddress sums = pinned(sums_at(0, 0, quad_id()) + 16 * quad_lane());
    // A lone column's sums are in every quad. So the quads can each keep a tile, and finish them all at once.
    const bool gathers = kMayGather && product.columns == 1;
    const int at_once = !gathers ? 1 : has_affine ? kWarpSize / kTileRows : product.gathered_tiles;
    const auto place_of = [&](int index) {
      return name == kGateUp ? locate(step_, product, sweep, index) : MatrixTile{0, sweep.first_tile + index};
    };
    const int column = gathers ? 0 : quad_id(), last_segment = (product.segments - 1) & ~1;
    const bool has_column = column < product.columns;
    const SharedAddress totals =
        pinned(shared_address(dynamic_shared()) + step_.totals_offset + 64 * column + 16 * quad_lane());
    const float* factor = &shared().norm_factors[norm % 2][sweep.token + column];
    gemv::PendingAffine upcoming;  // It comes from memory, so a turn ahead. A lane has a row of a tile
    const auto fetch_affine = [&](int first) {
      if (!has_affine || first >= sweep.tiles) return;
      const auto [pair, tile] =
          place_of(min(first + (lane_id() >= kTileRows) * kEpilogueWarps, sweep.tiles - 1));
      upcoming = {call, is_routed ? expert_of(step_, pair) : 0, tile * kTileRows + lane_id() % kTileRows};
    };
    fetch_affine(warp_);

    // The factors take a trip to L2. If the producers are waiting for room, some tiles come first.
    const int own_tiles = (sweep.tiles - warp_ + 1) / kEpilogueWarps;
    const int before_results = own_tiles * last_segment / 2 + min(at_once, own_tiles) - 1;
    int before_factor = !is_routed && sweep.tiles * product.segments >= step_.stages
                            ? min(kTilesBeforeFactor, before_results)
                            : 0;
    int skipped = warp_ * min(2, product.segments);  // The other warp's stages before this one's next

    // The first tiles to be finished are prepared before the earlier passes, which leave every tile a total.
#pragma unroll 1
    for (int next = warp_, own = warp_, segment = 0; next < sweep.tiles; next += at_once * kEpilogueWarps) {
      const int kept = next + (gathers ? quad_id() * kEpilogueWarps : 0);
      const auto take = prepare(place_of(kept), column,
                                has_column && kept < min(sweep.tiles, next + at_once * kEpilogueWarps));
      gemv::Affine of_rows[4];
      for (gemv::Affine& each : of_rows) each = {call.output_scale, 0};
      Values values = {};
      int left = gathers ? min(at_once, (sweep.tiles - next + 1) / kEpilogueWarps) : 1;
#pragma unroll 1
      do {
        if (before_factor-- == 0) share_factors(norm);
        if (own == warp_ && segment == 0) begin_task();
        const int stages = min(2, product.segments - segment);
        const bool is_final = segment == last_segment, is_kept = !kMayGather || own == kept;
        const SharedAddress total = totals + own * 64 * product.columns;
        const float4 earlier = segment > 0 && has_column ? load_shared<float4>(total) : float4{};
        Values sum = {earlier.x, earlier.y, earlier.z, earlier.w};
        ring_.advance(skipped);
        own += kEpilogueWarps, left -= is_final, skipped = own <= sweep.tiles ? stages : 0;
        if (own >= sweep.tiles)
          own = warp_, segment += 2, skipped += warp_ * max(0, min(2, product.segments - segment));
        if (has_affine && left == 0) {  // As late as can be
          const gemv::Affine of_row = upcoming.get(call);
          fetch_affine(next + at_once * kEpilogueWarps);
          const int first = first_row(gathers ? quad_id() % 2 : 0);
          for (int i = 0; i < 4; ++i)
            of_rows[i] = {from_lane(of_row.scale, first + i), from_lane(of_row.bias, first + i)};
        }
#pragma unroll 1
        for (int i = 0; i < stages; ++i) add_stage(sum, sums);
        for (int i = 0; i < 4; ++i) values[i] = is_kept ? sum[i] : values[i];
        if (left == 0) break;
        if (!is_final) {
          if (quad_id() < product.columns) store_shared(total, as_chunk(sum));
          __syncwarp();
        }
      } while (true);
      await_factors(norm);
      for (int i = 0; i < 4; ++i) values[i] = of_rows[i](norm == kNoNorm ? values[i] : values[i] * *factor);
      take(values);
    }
    ring_.advance(skipped);
    end_task();
  }

  // Of so many math warps, from the one whose sums lie at `sums` on.
  template <int kMembers>
  __device__ static void add_members(Values& values, SharedAddress sums) {
    float4 parts[kMembers];
#pragma unroll
    for (int member = 0; member < kMembers; ++member)
      parts[member] = load_shared<float4>(sums_at(sums, member, 0));
    for (const float4& part : parts) gemv::add_quad(values, 0, part);
  }

  __device__ void add_stage(Values& values, uint32_t sums) {
    const SharedAddress first = pinned(ring_.address() + sums);
    await(shared().used[ring_.stage()], ring_.phase());
    add_members<kTeamWarps>(values, first);
    ring_.release(values[0]);
  }

  __device__ void finish_qkv() {
    for_each_sweep<false>(step_.products[kQkv], [&](const Sweep& sweep) {
      for_each_tile(kQkv, sweep, kAttentionNorm, [&](MatrixTile place, int column, bool is_live) {
        uint4* to = pinned(set_ + step_.qkv.place(first_row(place.tile) / 8u, column));
        const bool publishes = is_live && lane_id() % 2 == 0;
        return [=](const Values& x) {
          const uint4 chunk = join_halves(rounded(x));
          if (publishes) publish(to, chunk);
        };
      });
    });
  }

  __device__ void finish_router() {
    for_each_sweep<false>(step_.products[kRouter], [&](const Sweep& sweep) {
      for_each_tile<false>(kRouter, sweep, kMlpNorm, [&](MatrixTile place, int column, bool is_live) {
        const int logit = column * step_.routing.experts + first_row(place.tile);
        return [=, to = pinned(set_ + step_.logits_offset + logit / 4u)](const Values& x) {
          if (is_live) publish(to, as_chunk(x));
        };
      });
    });
  }

  __device__ void finish_gate_up() {
    const Product& product = step_.products[kGateUp];
    const Vector& inner = step_.products[kDown].x;
    for_each_sweep(product, [&](const Sweep& sweep) {
      for_each_tile(kGateUp, sweep, kMlpNorm, [&](MatrixTile place, int column, bool is_live) {
        uint4* to = pinned(set_ + inner.place(place.tile, place.pair + column));
        const bool publishes = is_live && quad_lane() == 0, is_shuffled = inner.is_shuffled;
        return [=](const Values& x) {
          const uint4 chunk =
              join_quarters(pack<T>(__fmul_rn(silu(x[0]), x[1]), __fmul_rn(silu(x[2]), x[3])), 1);
          if (publishes) publish(to, arranged(chunk, is_shuffled));
        };
      });
    });
  }

  // A joined tile is one long run of stages, so the first warp takes them all.
  __device__ void finish_experts() {
    const Product& product = step_.products[kDown];
    begin_task();
    for_each_sweep(product, [&](const Sweep& sweep) {
      if (warp_ > 0) return skip_tile(product);
      const int tile = sweep.first_tile;
      const auto add = adder_to_residual(layer_ + 1, false, tile, tile - first_tile_of_block(product));
      await(shared().weighed[layer_ & 1], layer_ >> 1 & 1);
      Values total = {};
      add_pairs(total, tile);
      add(total);
    });
    end_task();
  }

  // A quad adds up the pairs of its token. The quads take turns at fetching the pairs' scales, a turn ahead.
  __device__ void add_pairs(Values& total, int tile) {
    const Product& product = step_.products[kDown];
    const gemv::Call call = call_of(kDown);
    const bool has_affine = call.has(gemv::kAffine);
    gemv::PendingAffine pending[4];
    Choice choice;
#pragma unroll 1
    for (int first = -kQuads; first < product.joined_pairs; first += kQuads) {
      const int end = min(first + kQuads, product.joined_pairs);
      Values scales, biases;
      for (int i = 0; i < 4 && first >= 0; ++i) {
        const gemv::Affine affine = has_affine ? pending[i].get(call) : gemv::Affine{call.output_scale, 0};
        scales[i] = affine.scale * choice.weight, biases[i] = affine.bias * choice.weight;
      }
#pragma unroll 1
      for (int pair = max(first, 0); pair < end && call.epilogue.bias.row.data; ++pair) {
        for (int i = 0; i < 4; ++i) {
          const float bias = of_pair(biases[i], pair);
          if (is_own(pair)) total[i] += bias;
        }
      }
      if (end < product.joined_pairs) {
        choice = load_shared<Choice>(choice_at(step_, min(end + quad_id(), product.joined_pairs - 1)));
        for (int i = 0; i < 4 && has_affine; ++i) pending[i] = {call, choice.expert, first_row(tile) + i};
      }
#pragma unroll 1
      for (int pair = max(first, 0); pair < end; pair += 1 + product.halves_shift)
        add_row(total, scales, pair);
    }
  }

  __device__ static float of_pair(float x, uint32_t pair) {
    return from_lane(x, pair % kQuads * 4 + quad_lane());
  }
  __device__ bool is_own(int pair) const {
    return uint32_t(pair - quad_id() * step_.top_k.value) < uint32_t(step_.top_k.value);
  }

  // The stages of a pair, or of two that share them.
  __device__ void add_row(Values& total, const Values& scales, int pair) {
    const Product& product = step_.products[kDown];
    const int pairs[] = {pair, pair + product.halves_shift};
    const bool are_own[] = {is_own(pairs[0]), is_own(pairs[1])};
    Values of_halves[2];
    for (int i = 0; i < 8; ++i) of_halves[i / 4][i % 4] = of_pair(scales[i % 4], pairs[i / 4]);
#pragma unroll 1
    for (int left = product.row_segments.value; left > 0; --left) {
      const SharedAddress sums = pinned(sums_at(ring_.address(), 0, quad_id()) + 16 * quad_lane());
      await(shared().used[ring_.stage()], ring_.phase());
      Values parts[2] = {};
      for (int half = 0; half < 2; ++half) {
        add_members<kHalfTeam>(parts[half], sums_at(sums, half * kHalfTeam, 0));
        for (int i = 0; i < 4 && are_own[half]; ++i)
          total[i] = fmaf(parts[half][i], of_halves[half][i], total[i]);
      }
      ring_.release(parts[0][0] + parts[1][0]);
    }
  }

  __device__ void finish_residual(int name) {
    for_each_sweep<false>(step_.products[kOut], [&](const Sweep& sweep) {
      for_each_tile<false>(name, sweep, kNoNorm, [&](MatrixTile place, int, bool) {
        const int tile = place.tile;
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

  __device__ void publish_input() const {
    for_each_sweep<false>(step_.products[kOut], [&](const Sweep& sweep) {
#pragma unroll 1
      for (int own = warp_; own < sweep.tiles; own += kEpilogueWarps) {
        const int tile = sweep.first_tile + own, token = min(quad_id(), step_.tokens - 1);
        store_shared(residual(own), at<uint2>(row_at(step_.x, token) + 2 * first_row(tile)));
        Values nothing = {};
        adder_to_residual(0, false, tile, own)(nothing);
      }
    });
  }

  // True only the first time in a layer.
  __device__ bool is_new(Norm norm) {
    const int known = known_norm_;
    return norm != kNoNorm && (known_norm_ = 2 * layer_ + norm) != known;
  }

  // The second warp has no more tiles than the first, and often none, so it finds the factors for both.
  __device__ void share_factors(Norm norm) {
    if (warp_ == 0 || !is_new(norm)) return;
    const float factor = norm_factor(norm);
    if (quad_lane() == 0) shared().norm_factors[norm][quad_id()] = factor;
    __syncwarp();
    arrive_at_group(2, kEpilogueWarps * kWarpSize);
  }

  __device__ void await_factors(Norm norm) {
    if (warp_ == 0 && is_new(norm)) wait_at_group(2, kEpilogueWarps * kWarpSize);
  }

  // Of the quad's token, or of the last one. Each tile's squares are a chunk for every four tokens.
  __device__ float norm_factor(bool before_mlp) const {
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
    return __fdividef(rsqrtf(__fdividef(own, step_.hidden) + step_.norm_eps), undone_guard);
  }

  // The rest.

  // Once all squares of this layer's input have come, nobody reads the set of the layer before any more. Its
  // next use is two layers on, and follows from what this warp publishes after the fence.
  __device__ void clear_exchanges() {
    const Product& out = step_.products[kOut];
    if (warp_ > 0 || block_id() * out.block_tiles >= out.all_tiles || layer_ == 0 ||
        layer_ + 2 >= step_.layer_count)
      return;
    if (is_new(kAttentionNorm)) norm_factor(kAttentionNorm);
    uint4* set = step_.set_of(layer_ + 2);
#pragma unroll 1
    for (int i = block_id() * kWarpSize + lane_id(); i < step_.set_chunks; i += step_.clearing_threads)
      store_relaxed(set + i, {kMissing, kMissing, kMissing, kMissing});
    fence_grid();
    __syncwarp();
  }

  // By the warp that has nothing to clear.
  __device__ void release_attention() {
    begin_task();
    for_each_item([&](const Item& item) {
#pragma unroll 1
      for (int left = key_stages(step_, item) + kTeams; left > 0; --left) {
        if (warp_ > 0) await(shared().used[ring_.stage()], ring_.phase());
        warp_ > 0 ? ring_.release() : ring_.advance();
      }
    });
    end_task();
  }

  const Step& step_;
  Ring<1> ring_;
  const int warp_;
  int layer_ = 0, task_phase_ = 1;
  uint4* set_ = nullptr;
  int known_norm_ = -1;
};

}  // namespace decodeops::layers
