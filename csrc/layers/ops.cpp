// Schema and checks of decoder_layers.
#include <algorithm>
#include <cmath>
#include <deque>

#include "attention/ops.h"
#include "binding/caches.h"
#include "binding/checks.h"
#include "binding/in_place.h"
#include "binding/registry.h"
#include "binding/rotary.h"
#include "binding/weights.h"
#include "gemv/args.h"
#include "layers/kernels.h"

namespace decodeops::layers {
namespace {

using namespace binding;

void expect_length(const Call& call, const char* name, size_t for_each_layer, bool may_be_empty) {
  const size_t length = call.tensors(name).size(), layers = call.tensors("k_caches").size();
  if (length == for_each_layer * layers || (may_be_empty && length == 0)) return;
  call.label(name).must_be(may_be_empty ? "empty, or " : "", "a list of ", for_each_layer,
                           " for each of the ", layers, " layers, got ", length, " entries");
}

// Checks all that the layers share, and returns its sizes and scalars.
Params check_step(Call& call) {
  const Tensor &x = call.tensor("x"), &q_indptr = call.tensor("q_indptr");
  Params params;
  attention::DecodeParams& attention = params.attention;
  expect_type(x, {Type::f16, Type::bf16});
  expect_rank(x, 2, "[tokens, hidden]");
  attention.requests = attention.tokens = expect_count(x, "tokens", x.size(0), 0, attention::kMaxRequests);
  if (q_indptr) {
    expect_indices(q_indptr);
    expect_rank(q_indptr, 1, "[requests + 1]");
    attention.requests =
        expect_count(q_indptr, "entries", q_indptr.size(0), 1, attention::kMaxRequests + 1) - 1;
    attention.max_q_len = attention.tokens;
  }
  expect_indices(call.tensor("slots"));
  expect_shape(call.tensor("slots"), {attention.tokens}, "[tokens]");
  expect_indices(call.tensor("seq_lens"));
  expect_shape(call.tensor("seq_lens"), {attention.requests}, "[requests]");
  attention.window = attention::expect_window(call);
  params.norm_eps = expect_non_negative(call, "norm_eps");
  params.routing.tokens = attention.tokens, params.routing.renormalize = call.flag("renormalize");
  if (call.integer("top_k")) params.routing.top_k = expect_within(call, "top_k", 1, moe::kMaxChoices);

  const size_t products = params.routing.top_k ? kProducts : kProducts - 1;
  expect_length(call, "v_caches", 1, false), expect_length(call, "norms", 2, false);
  expect_length(call, "weights", products, false);
  for (const char* name : {"scales", "zeros", "alphas", "biases"}) expect_length(call, name, products, true);
  for (const char* name : {"head_norms", "cache_scales"}) expect_length(call, name, 2, true);
  return params;
}

// Checks one layer, and describes it as a run of its own.
class LayerReader {
 public:
  // Copies of tensors that kernels cannot read as they are go to `copies`.
  LayerReader(Call& call, const Params& step, size_t index, std::deque<Tensor>& copies)
      : call_(call), x_(call.tensor("x")), index_(index), copies_(copies), params_(step) {
    read_caches();
    for (size_t i = 0; i < 2; ++i) {
      layer_.norms[i] = read_norm(entry("norms", 2 * index + i), x_.size(1), "[hidden]");
      layer_.head_norms[i] =
          read_norm(entry("head_norms", 2 * index + i), params_.attention.head_size, "[head_size]");
    }
    read_products();
    params_.layers = {layer_};
  }

  const Params& params() const { return params_; }

  // Layers can share a launch if these are equal.
  const std::vector<int64_t>& layouts() const { return layouts_; }

 private:
  const Tensor& entry(const char* name, size_t position) const {
    static const Tensor none;
    const std::vector<Tensor>& list = call_.tensors(name);
    if (list.empty()) return none;
    expect_device_of(list[position], x_);
    return list[position];
  }

  const void* note(const Tensor& tensor) {
    layouts_.insert(layouts_.end(), {tensor ? tensor.rank() : -1, static_cast<int64_t>(tensor.type())});
    for (int dim = 0; dim < tensor.rank(); ++dim)
      layouts_.insert(layouts_.end(), {tensor.size(dim), tensor.stride(dim)});
    return tensor.data();
  }

  // With dense rows that start at multiples of `row_bytes`, from a multiple of 16 on.
  const Tensor& aligned(const Tensor& tensor, int row_bytes) {
    if (!tensor || !call_.runs_kernels()) return tensor;
    const bool suits = tensor.has_rows_aligned_to(row_bytes) &&
                       reinterpret_cast<uintptr_t>(tensor.data()) % kVectorBytes == 0;
    return suits ? tensor : copies_.emplace_back(tensor.aligned_copy());
  }

  void read_caches() {
    const Tensor &k = entry("k_caches", index_), &v = entry("v_caches", index_);
    attention::DecodeParams& attention = params_.attention;
    expect_rank(k, 4, "[pages, page_size, kv_heads, head_size]");
    attention.kv_heads = expect_count(k, "heads", k.size(2), 1, kMaxHeads);
    attention.head_size = check_head_size(k, kMaxHeadSize);
    attention.sm_scale = static_cast<float>(1 / std::sqrt(attention.head_size));
    check_cache_pair(k, v, x_);
    attention::check_page_table(call_, k, attention);
    check_angles(call_, attention.tokens, attention.head_size);
    attention.k = rows<3>(k), attention.v = rows<3>(v);
    note(k), note(v), layer_.caches[0] = k.data(), layer_.caches[1] = v.data();
    for (size_t i = 0; i < 2; ++i) {
      const Tensor& scale = entry("cache_scales", 2 * index_ + i);
      check_cache_scale(scale, attention.kv_heads);
      (i ? attention.v_scale : attention.k_scale) = floats(scale), layer_.cache_scales[i] = note(scale);
    }
  }

  const void* read_norm(const Tensor& weight, int64_t size, const char* layout) {
    expect_type_of(weight, x_);
    expect_shape(weight, {size}, layout);
    return aligned(weight, kVectorBytes).data();
  }

  void read_products() {
    attention::DecodeParams& attention = params_.attention;
    moe::RouteParams& routing = params_.routing;
    const int64_t hidden = x_.size(1), head_size = attention.head_size,
                  group_rows = head_size * attention.kv_heads;
    position_ = index_ * (routing.top_k ? kProducts : kProducts - 1);

    const Tensor& qkv = read_product(kQkv, 0, hidden);
    if (qkv.size(0) % group_rows != 0 || qkv.size(0) < 3 * group_rows) {
      qkv.label().must_be("of (q_heads + 2 * ", attention.kv_heads, ") * ", head_size,
                          " rows, with q_heads a multiple of the caches' heads, got ", qkv.size(0));
    }
    attention.q_heads =
        expect_count(qkv, "query heads", (qkv.size(0) - 2 * group_rows) / head_size, 1, kMaxHeads / 2);
    expect_outputs(read_product(kOut, 0, attention.q_heads * head_size), hidden);
    if (routing.top_k) {
      const Tensor& router = read_product(kRouter, 0, hidden);
      routing.experts = expect_count(router, "experts", router.size(0), routing.top_k, moe::kMaxExperts);
    }
    const Tensor& gate_up = read_product(kGateUp, routing.experts, hidden);
    if (gate_up.size(-2) % 16 != 0)
      gate_up.label().must_be("of a multiple of 16 rows, got ", gate_up.size(-2));
    expect_outputs(read_product(kDown, routing.experts, gate_up.size(-2) / 2), hidden);
    gemv::Epilogue& gate = params_.projections[kGateUp].problem.epilogue;
    gate.gated = true, gate.activation = gemv::Activation::silu;
    gate.is_stacked = expect_choice(call_, "gate_layout", {"interleaved", "stacked"}) != 1;
  }

  static void expect_outputs(const Tensor& weight, int64_t hidden) {
    if (weight.size(-2) != hidden)
      weight.label().must_be("of ", hidden, " rows, as x has columns, got ", weight.size(-2));
  }

  // Reads the lists' next entries, and returns the weight.
  const Tensor& read_product(ProductName name, int experts, int64_t inputs) {
    const size_t position = position_++;
    const Tensor &weight = entry("weights", position), &alpha = entry("alphas", position),
                 &bias = entry("biases", position);
    expect_type(weight, {x_.type(), Type::e4m3, Type::i32, Type::u8, Type::e2m1x2});
    expect_rank(weight, experts ? 3 : 2, experts ? "[E, N, ...]" : "[N, ...]");
    const int per_element = weight.type() == Type::i32    ? kInt4PerWord
                            : gemv::is_packed_fp4(weight) ? kFp4PerByte
                                                          : 1;
    const WeightShape shape = check_sizes(weight, per_element, "[..., N, K / values in an element]");
    if (shape.k != inputs) weight.label().must_be("of K = ", inputs, " inputs, got ", shape.k);
    if (experts && shape.batches != experts)
      weight.label().must_be("of ", experts, " experts, as the router has rows, got ", shape.batches);
    check_alpha(alpha, shape);
    expect_float(bias);
    expect_shape(bias, weight.shape().without_last(), experts ? "[E, N]" : "[N]");

    auto& [problem, weights] = params_.projections[name];
    problem.batches = shape.batches, problem.m = params_.tokens(), problem.n = shape.n, problem.k = shape.k;
    problem.weight = row_starts(weight);
    problem.epilogue.alpha = gemv::float_rows(alpha), problem.epilogue.bias = gemv::float_rows(bias);
    Matrix& matrix = layer_.matrices[name];
    matrix.weight = note(weight), matrix.alpha = note(alpha), matrix.bias = note(bias);
    read_scales(name, weight, shape, position);
    return weight;
  }

  void read_scales(ProductName name, const Tensor& weight, const WeightShape& shape, size_t position) {
    const Tensor *scales = &entry("scales", position), *zeros = &entry("zeros", position);
    auto& [problem, weights] = params_.projections[name];
    const bool is_int4 = weight.type() == Type::i32, is_fp4 = gemv::is_packed_fp4(weight);
    if (!is_int4) gemv::expect_none(*zeros, weight);
    if ((is_int4 || is_fp4) && !*scales) {
      Label label = call_.label("scales");
      label.position = static_cast<int>(position);
      label.must_be("given when ", weight.label(), " is ", weight.type(), ", got None");
    }
    if (is_int4) {
      expect_float(*scales);
      weights = {gemv::WeightFormat::int4, {}, {}, {}, check_groups(call_, weight, *scales, shape)};
      expect_type(*zeros, {Type::i8});
      expect_shape(*zeros, scales->shape(), "[..., N, groups]");
      scales = &aligned(*scales, 1), zeros = &aligned(*zeros, 1);
    } else if (is_fp4) {
      expect_type(*scales, {Type::e4m3});
      expect_shape(*scales, weight.shape().with_last(shape.k / kFp4PerScale), "[..., N, K / 16]");
      weights = {gemv::WeightFormat::fp4, {}, {}, {}, kFp4PerScale};
      scales = &aligned(*scales, gemv::fp4_scale_alignment(kFp4PerScale));
    } else if (weight.type() == Type::e4m3) {
      std::vector<int64_t> blocks = weight.shape().with_last(gemv::scale_blocks(shape.k));
      blocks[blocks.size() - 2] = gemv::scale_blocks(shape.n);
      gemv::expect_scale_type(*scales);
      expect_shape(*scales, blocks, "[..., ceil(N / 128), ceil(K / 128)]");
      weights.format = gemv::WeightFormat::bytes, problem.block_scales = gemv::block_scales(*scales);
    } else {
      gemv::expect_none(*scales, weight);
    }
    if (weights.group_size)
      weights.scales = {
          scales->data(), {broadcast_stride(*scales, -3), scales->stride(-2)}, dtype_of(*scales)};
    if (*zeros)
      weights.zeros = {static_cast<const int8_t*>(zeros->data()),
                       {broadcast_stride(*zeros, -3), zeros->stride(-2)}};
    layer_.matrices[name].scales = note(*scales), layer_.matrices[name].zeros = note(*zeros);
  }

  Call& call_;
  const Tensor& x_;
  const size_t index_;
  std::deque<Tensor>& copies_;
  Params params_;
  Layer layer_ = {};
  std::vector<int64_t> layouts_;
  size_t position_ = 0;  // In the lists of the products
};

void launch(Call& call, Params& params, const Tensor& x) {
  params.x = {x.data(), {x.size(1)}, dtype_of(x)};
  params.rotation = rotation<rope::Rotation>(call, rope::kVectorWidth);
  params.slots = indices(call.tensor("slots"));
  params.attention.table.lengths = indices(call.tensor("seq_lens"));
  params.attention.q_indptr = indices(call.tensor("q_indptr"));

  const Gpu gpu = call.gpu();
  for (int first = 0, next; first < static_cast<int>(params.layers.size()); first = next) {
    next = run_persistent(params, first, gpu);
    if (next > first) continue;
    const Tensor activations =
        Tensor::allocate({activation_bytes(params)}, Type::u8, call.device(), call.label("scratch memory"));
    return run_separately(params, first, activations.data(), gpu);
  }
}

void decoder_layers_op(Call& call) {
  const Params step = check_step(call);
  std::deque<Tensor> copies;
  std::vector<Params> runs;
  std::vector<int64_t> layouts;
  for (size_t index = 0; index < call.tensors("k_caches").size(); ++index) {
    const LayerReader reader(call, step, index, copies);
    if (reader.layouts() == layouts) {
      runs.back().layers.push_back(reader.params().layers[0]);
    } else {
      runs.push_back(reader.params()), layouts = reader.layouts();
    }
  }
  if (!call.runs_kernels()) return;

  if (step.tokens() == 0) return;
  Tensor x = working_view(call.tensor("x"));
  make_dense(x);
  for (Params& run : runs) launch(call, run, x);
  write_back(call.tensor("x"), x);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(DECODEOPS_NAMESPACE, m) {
  define<decoder_layers_op>(
      m,
      "decoder_layers(Tensor(a!) x, Tensor(b!)[] k_caches, Tensor(c!)[] v_caches, Tensor[] norms, Tensor[] "
      "weights, "
      "Tensor?[] scales, Tensor?[] zeros, Tensor?[] alphas, Tensor?[] biases, Tensor?[] head_norms, "
      "Tensor?[] cache_scales, Tensor cos_sin, Tensor positions, Tensor slots, Tensor? kv_indptr, Tensor "
      "kv_indices, "
      "Tensor seq_lens, *, Tensor? q_indptr=None, int? group_size=None, str? gate_layout=None, float "
      "norm_eps=1e-6, "
      "int? window=None, int? top_k=None, bool renormalize=False) -> ()");
}

}  // namespace decodeops::layers
