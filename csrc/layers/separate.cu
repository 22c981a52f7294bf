// Decoder layers as the other families' kernels, for the calls that the persistent kernel cannot take.
#include <algorithm>
#include <utility>

#include "layers/plan.cuh"

namespace decodeops::layers {
namespace {

// Where a layer's intermediate results lie, in bytes.
struct Activations {
  int64_t qkv, attended, residual, inner, logits, weights, ids, kept_pairs, expert_results, end = 0;

  explicit Activations(const Params& params) {
    const int64_t tokens = params.tokens(), choices = params.routing.top_k;
    const auto reserve = [&](int64_t token_bytes) {
      return std::exchange(end, end + round_up<int64_t>(tokens * token_bytes, 16));
    };
    qkv = reserve(2 * params.projections[kQkv].problem.n);
    attended = reserve(2 * params.projections[kOut].problem.k), residual = reserve(2 * params.hidden());
    inner = reserve(2 * std::max<int64_t>(choices, 1) * params.projections[kDown].problem.k);
    logits = reserve(4 * params.routing.experts), weights = reserve(4 * choices), ids = reserve(4 * choices);
    kept_pairs = reserve(4 * choices), expert_results = reserve(2 * choices * params.hidden());
  }
};

class SeparateLayer {
 public:
  SeparateLayer(const Params& params, const Layer& layer, void* activations, const Gpu& gpu)
      : params_(params), layer_(layer), at_(params), base_(static_cast<char*>(activations)), gpu_(gpu) {}

  void run() const {
    const Rows<1> x = params_.x, qkv = rows(at_.qkv, params_.projections[kQkv].problem.n),
                  attended = rows(at_.attended, params_.projections[kOut].problem.k),
                  residual = rows(at_.residual, params_.hidden()),
                  inner = rows(at_.inner, params_.projections[kDown].problem.k);
    multiply(product(kQkv, x, qkv, layer_.norms[0]));
    attend(qkv, attended);
    multiply(product(kOut, attended, residual, nullptr, x));
    Projection gate_up = product(kGateUp, residual, inner, layer_.norms[1]),
               down = product(kDown, inner, x, nullptr, residual);
    if (params_.routing.experts > 0) return run_experts(residual, gate_up, down);
    multiply(gate_up), multiply(down);
  }

 private:
  Rows<1> rows(int64_t offset, int columns) const { return {base_ + offset, {columns}, params_.x.dtype}; }

  Projection product(int name, Rows<1> x, Rows<1> out, const void* norm, Rows<1> residual = {}) const {
    Projection projection = params_.projections[name];
    auto& [problem, weights] = projection;
    const Matrix& matrix = layer_.matrices[name];
    enter_layer(problem, matrix);
    if (weights.group_size) weights.scales.data = const_cast<void*>(matrix.scales);
    weights.zeros.data = static_cast<const int8_t*>(matrix.zeros);
    problem.x = {x.data, {0, x.stride[0]}, x.dtype};
    problem.prologue.norm_weight = {norm, 1, x.dtype}, problem.prologue.norm_eps = params_.norm_eps;
    problem.epilogue.out = {out.data, {0, out.stride[0]}, out.dtype};
    problem.epilogue.residual = {residual.data, 1, x.dtype},
    problem.epilogue.residual_row_stride = residual.stride[0];
    return projection;
  }

  gemv::Route route_of(const Projection& projection) const {
    return gemv::choose_route(projection.problem, projection.weights, false, gpu_.device);
  }

  void multiply(const Projection& projection) const {
    gemv::multiply(projection.problem, projection.weights, route_of(projection), gpu_);
  }

  void attend(Rows<1> qkv, Rows<1> attended) const {
    attention::DecodeParams call = params_.attention;
    const auto heads = [&](Rows<1> from, int first) {
      return Rows<2>{static_cast<char*>(from.data) + 2 * first * call.head_size,
                     {from.stride[0], call.head_size},
                     from.dtype};
    };
    call.q = heads(qkv, 0), call.out = heads(attended, 0);
    call.k.data = layer_.caches[0], call.v.data = layer_.caches[1];
    call.k_scale.data = layer_.cache_scales[0], call.v_scale.data = layer_.cache_scales[1];
    const CacheWrite write = {heads(qkv, call.q_heads),
                              heads(qkv, call.q_heads + call.kv_heads),
                              call.k,
                              call.v,
                              params_.slots,
                              call.k_scale,
                              call.v_scale,
                              call.tokens,
                              call.table.page_count,
                              call.table.page_size,
                              call.kv_heads,
                              call.head_size};
    rope::rope_append_kv({{call.q, call.q_heads},
                          params_.rotation,
                          write,
                          {layer_.head_norms[0], 1, qkv.dtype},
                          {layer_.head_norms[1], 1, qkv.dtype},
                          params_.norm_eps},
                         gpu_);
    attention::decode(call, gpu_);
  }

  void run_experts(Rows<1> x, Projection gate_up, Projection down) const {
    moe::RouteParams routing = params_.routing;
    const int top_k = routing.top_k;
    routing.logits = {base_ + at_.logits, {routing.experts}, DType::f32};
    routing.weights = reinterpret_cast<float*>(base_ + at_.weights),
    routing.ids = reinterpret_cast<int*>(base_ + at_.ids);
    multiply(product(kRouter, x, routing.logits, layer_.norms[1]));
    moe::moe_route(routing, gpu_);

    gemv::Routing& pairs = down.problem.routing;
    pairs.ids = {routing.ids}, pairs.top_k = top_k;
    gate_up.problem.routing = pairs;
    multiply(gate_up);
    pairs.has_x_for_each_pair = true, pairs.weights = {{routing.weights, 1, DType::f32}, top_k};
    const gemv::Route route = route_of(down);
    if (route.combines) return multiply(down);

    const Rows<1> results = rows(at_.expert_results, params_.hidden());
    pairs.weights = {}, pairs.kept_pairs = reinterpret_cast<int*>(base_ + at_.kept_pairs);
    down.problem.epilogue.residual = {}, down.problem.epilogue.out.data = results.data;
    gemv::multiply(down.problem, down.weights, route, gpu_);
    moe::moe_combine({results,
                      {routing.weights, {top_k}, DType::f32},
                      {{pairs.kept_pairs}, top_k},
                      x,
                      params_.x,
                      routing.tokens,
                      top_k,
                      routing.tokens * top_k,
                      params_.hidden()},
                     gpu_);
  }

  const Params& params_;
  const Layer& layer_;
  const Activations at_;
  char* const base_;
  const Gpu& gpu_;
};

}  // namespace

int64_t activation_bytes(const Params& params) { return Activations(params).end; }

void run_separately(const Params& params, int first, void* activations, const Gpu& gpu) {
  for (size_t layer = first; layer < params.layers.size(); ++layer)
    SeparateLayer(params, params.layers[layer], activations, gpu).run();
}

}  // namespace decodeops::layers
