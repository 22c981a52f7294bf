// Decides whether the persistent kernel takes a call, and lays it out.
#include "layers/plan.cuh"

#include <algorithm>

#include "attention/few_rows/products.cuh"

namespace decodeops::layers {
namespace {

constexpr int kLeastStages = 6;

// Measured on Hopper. Merging splits takes one more exchange, in which time a block could attend to about so
// many bytes of keys. Before experts it may take more, since they then keep no weights out of the ring.
constexpr int kWholeKeyBytes = 64 * 1024, kWholeKeysBeforeExperts = 384, kLeastSpan = 128;

bool suits_attention(const Params& params) {
  const attention::DecodeParams& call = params.attention;
  return call.tokens <= kMostTokens && call.requests <= kWarpSize && call.head_size <= kMostHeadSize &&
         call.head_size % 16 == 0 && params.rotation.width % rope::kVectorWidth == 0 &&
         call.k.dtype != DType::e5m2 && is_aligned(call.k) && is_aligned(call.v);
}

// Offsets within 16 bytes are worked out for the first layer, and must hold for all.
bool has_aligned_layers(const Params& params) {
  uintptr_t bits = 0;
  const auto add = [&](const void* data) { bits |= reinterpret_cast<uintptr_t>(data); };
  for (const Layer& layer : params.layers) {
    add(layer.caches[0]), add(layer.caches[1]);
    for (int name = 0; name < kProducts; ++name) {
      if (params.projections[name].weights.group_size)
        add(layer.matrices[name].scales), add(layer.matrices[name].zeros);
    }
  }
  return bits % 16 == 0;
}

int format_index(const Projection& projection, DType dtype) {
  int found = -1;
  gemv::with_format(projection.problem, projection.weights, dtype, [&](auto wanted) {
    const auto note = [&](int index, auto tag) {
      if (std::is_same_v<decltype(tag), decltype(wanted)>) found = index;
      return found >= 0;
    };
    visit_formats<half>(note) || visit_formats<bfloat16>(note);
  });
  return found;
}

class Planner {
 public:
  Planner(Step& step, const Params& params, const DeviceFacts& device)
      : step_(step), params_(params), device_(device) {}

  bool lay_out() {
    step_.tokens = params_.tokens(), step_.hidden = params_.hidden(), step_.norm_eps = params_.norm_eps;
    step_.rotation = params_.rotation, step_.slots = params_.slots;
    step_.routing = params_.routing, step_.top_k = Divisor(std::max(1, params_.routing.top_k));
    for (int name = 0; name < kProducts; ++name) {
      if ((name != kRouter || step_.has_experts()) && !plan_product(name)) return false;
    }
    deal_gates();
    return params_.routing.experts <= kMostExperts && plan_attention() && plan_exchanges() &&
           plan_shared_memory();
  }

 private:
  int reserve(int64_t chunks) {
    const int64_t first = chunks_;
    chunks_ += round_up<int64_t>(chunks, 8);  // Whole lines
    return static_cast<int>(first);
  }

  Vector reserve_vector(int length, int columns) {
    return {reserve(int64_t{round_up(length, gemv::kTileInputs)} / 8 * columns), columns};
  }

  int blocks_for(int tiles) const { return ceil_div(tiles, ceil_div(tiles, device_.multiprocessors)); }

  // A block is slow to begin one task straight after another. The first blocks add to the residual stream and
  // the last ones attend, so q, k and v go between them where there is room, as the router goes last.
  int end_of_qkv(int tiles) const {
    const int own = blocks_for(tiles), after_residual = blocks_for(ceil_div(step_.hidden, kTileRows)) + own;
    return after_residual <= device_.multiprocessors ? after_residual : own;
  }

  // Where the blocks' runs divide a matrix, those that have the same expert read it in step, and only one of
  // them from memory.
  static int in_step(int run, int tiles) {
    for (int longer = run; 16 * (longer - run) <= run; ++longer) {
      if (tiles % longer == 0) return longer;
    }
    return run;
  }

  // Dealt out in turn, the first gates and ups of all blocks make the first inputs of the down projection. So
  // that need not wait for the last ones.
  void deal_gates() {
    Product& gate_up = step_.products[kGateUp];
    const int at_once = step_.has_experts() ? 2 : 4;  // A little over half of a warp's, in the usual models
    if (gate_up.all_tiles > gate_up.tiles.value || gate_up.block_tiles <= at_once * kEpilogueWarps) return;
    gate_up.block_step = 1, gate_up.tile_step = device_.multiprocessors;
    gate_up.full_blocks = (gate_up.all_tiles - 1) % device_.multiprocessors + 1;
    gate_up.gathered_tiles = at_once;
  }

  bool plan_product(int name) {
    const auto& [problem, weights] = params_.projections[name];
    Product& product = step_.products[name];
    const gemv::FormatFacts format = gemv::format_facts(problem, weights, params_.x.dtype);
    product.format = format_index(params_.projections[name], params_.x.dtype);
    product.row_bytes = problem.k / 8 * format.weight_bits;
    // What a stage holds past a row's end meets zeros, so it must not be able to read as NaN.
    const bool has_safe_end = format.weight_bits == 4 || product.row_bytes % gemv::kSlabRowBytes == 0;
    if (product.format < 0 || problem.n % kTileRows != 0 || !has_safe_end ||
        product.row_bytes > kMostRowBytes)
      return false;

    product.call = gemv::make_call(problem, weights, format), product.scale_kind = format.scales;
    product.tile_stride = kTileRows >> product.call.stack_shift;
    product.lower_rows = product.call.stack_shift ? product.call.stack_rows : kTileRows / 2;
    product.is_routed = step_.has_experts() && name >= kGateUp;
    const int pairs = product.is_routed ? step_.tokens * step_.top_k.value : 1;
    product.is_joined = product.is_routed && name == kDown;
    if (product.is_joined) {
      product.joined_pairs = pairs;
      product.halves_shift = format.weight_bits == 4 && product.row_bytes <= kSegmentBytes / 2;
    }
    product.row_segments = Divisor(ceil_div(product.row_bytes, kSegmentBytes));
    product.segments = ceil_div(product.joined_pairs, 1 << product.halves_shift) * product.row_segments.value;
    const int k_tiles = product.segment_k_tiles =
        (kSegmentBytes >> product.halves_shift) * 8 / format.weight_bits / gemv::kTileInputs;
    product.side_bytes = kScalesOffset - kPlacesOffset +
                         gemv::size_window(product.call, format.scales, kTileRows, 0, k_tiles, k_tiles);
    side_bytes_ = std::max(side_bytes_, product.side_bytes << product.halves_shift);

    const bool is_repeated = product.is_routed && name == kGateUp;
    product.matrix_tiles = Divisor(problem.n / kTileRows);
    product.tiles = Divisor(product.matrix_tiles.value * (is_repeated ? step_.top_k.value : 1));
    product.all_tiles = product.tiles.value * (is_repeated ? step_.tokens : 1);
    product.block_tiles = ceil_div(product.all_tiles, device_.multiprocessors);
    if (is_repeated && step_.tokens > 1)
      product.block_tiles = in_step(product.block_tiles, product.matrix_tiles.value);
    product.sweep_tiles = product.is_joined ? 1 : product.block_tiles;
    const bool is_reversed = name == kQkv || name == kRouter;
    const int end_block = name == kQkv ? end_of_qkv(product.all_tiles) : device_.multiprocessors;
    product.first_tile = is_reversed ? (end_block - 1) * product.block_tiles : 0;
    product.block_step = is_reversed ? -product.block_tiles : product.block_tiles;
    product.columns = product.is_routed ? 1 : step_.tokens;
    product.x = reserve_vector(problem.k, product.is_joined ? pairs : step_.tokens);
    product.x.order = format.order, product.x.is_shuffled = format.shuffle == gemv::Shuffle::pairs;
    if (product.segments > 2)
      totals_ =
          std::max(totals_, std::min(product.block_tiles, product.tiles.value) * product.columns * kTileRows);
    return true;
  }

  bool plan_attention() {
    const attention::DecodeCall& call = step_.attention = attention::make_call(params_.attention);
    step_.padded_head_size = call.head_size <= 64 ? 64 : kMostHeadSize;
    step_.bands = ceil_div(call.group.value, kItemRows);
    // At least half of the places are left for splitting long contexts.
    step_.waves = ceil_div(2 * step_.tokens * call.kv_heads * step_.bands, device_.multiprocessors);
    step_.whole_keys = std::max(kWholeKeyBytes / (2 * step_.padded_head_size),
                                step_.has_experts() ? kWholeKeysBeforeExperts : 0);
    step_.least_span = kLeastSpan;
    return step_.waves <= kMostItems;
  }

  bool plan_exchanges() {
    const attention::DecodeCall& call = step_.attention;
    step_.logits_offset = reserve(step_.tokens * step_.routing.experts / 4);
    for (int& offset : step_.squares_offsets)
      offset = reserve(ceil_div(step_.tokens, 4) * step_.hidden / kTileRows);
    step_.qkv = reserve_vector(params_.projections[kQkv].problem.n, step_.tokens);
    step_.splits_offset = reserve(int64_t{step_.waves} * device_.multiprocessors *
                                  std::min(kItemRows, call.group.value) * (1 + call.head_size / 4));
    step_.set_chunks = static_cast<int>(chunks_);
    step_.clearing_threads = blocks_for(step_.products[kOut].all_tiles) * kWarpSize;
    return chunks_ < 1 << 26;
  }

  bool plan_shared_memory() {
    step_.totals_offset = sizeof(Shared) + step_.products[kOut].block_tiles * kWarpSize * sizeof(uint2);
    step_.choices_offset = step_.totals_offset + totals_ * sizeof(float);
    step_.ring_offset =
        round_up<int>(step_.choices_offset + step_.tokens * step_.routing.top_k * sizeof(Choice), 128);
    const int result_bytes = attending_warps(step_.padded_head_size) * kItemRows *
                             (step_.padded_head_size > 64 ? sizeof(attention::WarpResult<kMostHeadSize>)
                                                          : sizeof(attention::WarpResult<64>));
    step_.stage_bytes = round_up(std::max(kPlacesOffset + side_bytes_, result_bytes), 128);
    step_.stages = std::min(
        kMostStages, (device_.max_shared_bytes - step_.ring_offset) / step_.stage_bytes / kTeams * kTeams);
    step_.products[kQkv].early_stages = step_.has_experts() ? INT32_MAX : 0;
    step_.products[kOut].early_stages = INT32_MAX;
    step_.products[kGateUp].early_stages = step_.has_experts() ? 0 : step_.stages;
    return step_.stages >= kLeastStages;
  }

  Step& step_;
  const Params& params_;
  const DeviceFacts& device_;
  int64_t chunks_ = 0;
  int side_bytes_ = 0, totals_ = 0;
};

}  // namespace

int run_persistent(const Params& params, int first, const Gpu& gpu) {
  if (!gpu.device.has_tma || !suits_attention(params) || !has_aligned_layers(params)) return first;
  Step step = {};
  if (!Planner(step, params, gpu.device).lay_out()) return first;
  step.layer_count = std::min(kMostLayers, static_cast<int>(params.layers.size()) - first);
  std::copy_n(params.layers.begin() + first, step.layer_count, step.layers);
  step.x = params.x;
  const size_t chunks = size_t{3} * step.set_chunks;
  step.exchanges = static_cast<uint4*>(gpu.scratch(chunks * sizeof(uint4) + 2 * kMostLayers * sizeof(float)));
  step.norm_guards = reinterpret_cast<float*>(step.exchanges + chunks);
  prepare(step, gpu);
  const bool has_run =
      params.x.dtype == DType::f16 ? launch_step<half>(step, gpu) : launch_step<bfloat16>(step, gpu);
  return has_run ? first + step.layer_count : first;
}

}  // namespace decodeops::layers
