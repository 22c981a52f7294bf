// Schemas and checks of linear attention.
#include "binding/caches.h"
#include "binding/checks.h"
#include "binding/in_place.h"
#include "binding/registry.h"
#include "binding/to_views.h"
#include "lightning/kernels.h"

namespace decodeops::lightning {
namespace {

using namespace binding;

constexpr int kMaxRequests = 1 << 24;  // And tokens, of the gated delta rule

// A pool is [slots, heads, rows, columns]. Without a table of slots, it has one for each request.
// Returns the number of slots.
int check_pool(const Tensor& pool, const Tensor& slots, int batch, Dims state_shape, const char* layout) {
  expect_indices(slots);
  expect_rank(pool, 4, layout);
  const int count = slots ? expect_count(pool, "slots", pool.size(0), 0, kMaxInt) : batch;
  expect_shape(pool, {count, state_shape[0], state_shape[1], state_shape[2]}, layout);
  expect_aligned_rows(pool, kVectorBytes);
  return count;
}

Indices slot_table(Tensor& slots) {
  if (slots && slots.rank() == 2) make_dense(slots);
  return indices(slots);
}

// Checks q, k, v, out and slopes, and notes their sizes.
void check_tokens(Call& call, DecodeParams& params) {
  const Tensor& q = call.tensor("q");
  const Tensor& k = call.tensor("k");
  const Tensor& v = call.tensor("v");
  const Tensor& out = call.tensor("out");
  params.key_size = check_token_rows(q);
  params.batch = expect_count(q, "requests", q.size(0), 0, kMaxInt);
  params.heads = static_cast<int>(q.size(1));
  expect_type_of(k, q);
  expect_shape(k, q.shape(), "[batch, heads, key_size]");
  expect_type_of(v, q);
  params.value_size = check_token_rows(v);
  expect_shape(v, {params.batch, params.heads, params.value_size}, "[batch, heads, value_size]");
  expect_type_of(out, q);
  expect_shape(out, v.shape(), "[batch, heads, value_size]");
  expect_float(call.tensor("slopes"));
  expect_shape(call.tensor("slopes"), {params.heads}, "[heads]");
}

// Checks state, past_state and slots, and notes the number of slots.
void check_states(Call& call, DecodeParams& params) {
  const Tensor& state = call.tensor("state");
  const Tensor& past_state = call.tensor("past_state");
  const Tensor& slots = call.tensor("slots");
  const char* layout =
      slots ? "[slots, heads, key_size, value_size]" : "[batch, heads, key_size, value_size]";
  expect_shape(slots, {params.batch}, "[batch]");
  expect_type(state, {Type::f32});
  params.slot_count =
      check_pool(state, slots, params.batch, {params.heads, params.key_size, params.value_size}, layout);
  expect_type(past_state, {Type::f32});
  expect_shape(past_state, state.shape(), layout);
  expect_aligned_rows(past_state, kVectorBytes);
}

void lightning_attention_decode_op(Call& call) {
  const Tensor& out = call.tensor("out");
  const Tensor& state = call.tensor("state");
  const Tensor& past_state = call.tensor("past_state");
  DecodeParams params;
  check_tokens(call, params);
  check_states(call, params);
  if (!call.runs_kernels()) return;

  if (out.elements() == 0) return;
  Tensor working_out = working_view(out);
  params.q = aligned_rows<2>(call.tensor("q"), kVectorBytes);
  params.k = aligned_rows<2>(call.tensor("k"), kVectorBytes);
  params.v = aligned_rows<2>(call.tensor("v"), kVectorBytes);
  params.out = aligned_rows<2>(working_out, 1);
  params.past_state = strided<const float, 3>(past_state ? past_state : state);
  params.state = strided<float, 3>(state);
  params.slopes = floats(call.tensor("slopes"));
  params.slots = slot_table(call.tensor("slots"));
  lightning_attention_decode(params, call.gpu());
  write_back(out, working_out);
}

// Checks qkv, q_indptr, slots and accepted, and notes the numbers of tokens and requests.
void check_requests(Call& call, GatedDeltaParams& params) {
  const Tensor &qkv = call.tensor("qkv"), &q_indptr = call.tensor("q_indptr"), &slots = call.tensor("slots");
  expect_float(qkv);
  expect_rank(qkv, 2, "[tokens, channels]");
  params.batch = params.tokens = expect_count(qkv, "tokens", qkv.size(0), 0, kMaxRequests);
  expect_indices(q_indptr);
  expect_rank(q_indptr, 1, "[batch + 1]");
  if (q_indptr) params.batch = expect_count(q_indptr, "entries", q_indptr.size(0), 1, kMaxRequests + 1) - 1;
  if (slots && slots.rank() == 2) {
    params.request_tokens = expect_count(slots, "columns", slots.size(1), 1, kMaxRequestTokens);
    expect_shape(slots, {params.batch, params.request_tokens}, "[batch, tokens of a request]");
  } else {
    expect_shape(slots, {params.batch}, "[batch]");
  }
  expect_indices(call.tensor("accepted"));
  expect_shape(call.tensor("accepted"), {params.batch}, "[batch]");
}

// Checks state and out, and notes the heads and their sizes.
void check_heads(Call& call, GatedDeltaParams& params) {
  const Tensor &state = call.tensor("state"), &slots = call.tensor("slots"), &qkv = call.tensor("qkv");
  const char* layout =
      slots ? "[slots, heads, value_size, key_size]" : "[batch, heads, value_size, key_size]";
  if (state.type() != Type::f32 && state.type() != qkv.type())
    state.label().must_be("float32, or ", qkv.type(), " as qkv is, got ", state.type());
  expect_rank(state, 4, layout);
  params.heads = expect_count(state, "heads", state.size(1), 1, kMaxHeads);
  const int64_t value_size = state.size(2), key_size = state.size(3);
  if (value_size % 8 != 0 || key_size % 8 != 0)
    state.label().must_be("of shape ", layout, " with sizes that are multiples of 8, got ", state.shape());
  params.value_size = expect_count(state, "rows in a head", value_size, 8, kMaxDeltaSize);
  params.key_size = expect_count(state, "columns", key_size, 8, kMaxDeltaSize);
  params.slot_count = check_pool(state, slots, params.batch, {params.heads, value_size, key_size}, layout);
  params.null_slot = expect_within(call, "null_slot", -1, kMaxInt);

  const int64_t key_channels = qkv.size(1) - params.heads * value_size,
                key_heads = key_channels / (2 * key_size);
  if (key_heads < 1 || key_channels % (2 * key_size) != 0 || params.heads % key_heads != 0) {
    qkv.label().must_be("of shape [tokens, 2 * key_heads * ", key_size, " + ", params.heads, " * ",
                        value_size, "] with key_heads dividing ", params.heads, ", got ", qkv.shape());
  }
  params.key_heads = static_cast<int>(key_heads);
  expect_type_of(call.tensor("out"), qkv);
  expect_shape(call.tensor("out"), {params.tokens, params.heads, value_size}, "[tokens, heads, value_size]");
}

void check_convolution(Call& call, const GatedDeltaParams& params) {
  const Tensor &weight = call.tensor("conv_weight"), &bias = call.tensor("conv_bias");
  const Tensor &state = call.tensor("conv_state"), &qkv = call.tensor("qkv");
  const int64_t channels = qkv.size(1);
  expect_float(weight);
  expect_shape(weight, {channels, kTaps}, "[channels, taps]");
  expect_float(bias);
  expect_shape(bias, {channels}, "[channels]");
  expect_type_of(state, qkv);
  expect_rank(state, 3, "[slots, channels, inputs]");
  expect_shape(state, {params.slot_count, channels, state.size(2)}, "[slots, channels, inputs]");
  if (const int needed = kTaps - 2 + params.request_tokens; state.size(2) < needed) {
    state.label().must_be("of shape [slots, channels, at least ", needed, "] for ", params.request_tokens,
                          " tokens a request, got ", state.shape());
  }
}

// Notes the options.
void check_gates(Call& call, GatedDeltaParams& params) {
  for (const char* name : {"a", "b", "z"}) expect_type_of(call.tensor(name), call.tensor("qkv"));
  for (const char* name : {"a_log", "dt_bias", "norm_weight"}) expect_float(call.tensor(name));
  const Tensor& a = call.tensor("a");
  params.has_column_decays = a.rank() == 3;
  if (params.has_column_decays) {
    expect_shape(a, {params.tokens, params.heads, params.key_size}, "[tokens, heads, key_size]");
    expect_shape(call.tensor("dt_bias"), {params.heads, params.key_size}, "[heads, key_size]");
  } else {
    expect_shape(a, {params.tokens, params.heads}, "[tokens, heads]");
    expect_shape(call.tensor("dt_bias"), {params.heads}, "[heads]");
  }
  expect_shape(call.tensor("b"), {params.tokens, params.heads}, "[tokens, heads]");
  expect_shape(call.tensor("a_log"), {params.heads}, "[heads]");
  expect_shape_of(call.tensor("z"), call.tensor("out"));
  expect_shape(call.tensor("norm_weight"), {params.value_size}, "[value_size]");
  params.norm_eps = expect_non_negative(call, "norm_eps");
  params.has_sigmoid_gate = expect_choice(call, "activation", {"silu", "sigmoid"}) == 2;
}

Floats dense_floats(Tensor& tensor) {
  make_dense(tensor);
  return {tensor.data(), 1, dtype_of(tensor)};
}

void gated_delta_decode_op(Call& call) {
  GatedDeltaParams params;
  check_requests(call, params);
  check_heads(call, params);
  check_convolution(call, params);
  check_gates(call, params);
  if (!call.runs_kernels()) return;

  if (params.tokens == 0 || params.batch == 0) return;
  Tensor working_out = working_view(call.tensor("out"));
  params.out = aligned_rows<2>(working_out, 1);
  params.z = aligned_rows<2>(call.tensor("z"), 1);
  params.state = rows<3>(call.tensor("state"));
  params.conv_state = rows<3>(call.tensor("conv_state"));
  params.qkv = aligned_rows<1>(call.tensor("qkv"), 1);
  params.a = params.has_column_decays ? aligned_rows<2>(call.tensor("a"), 1) : rows<2>(call.tensor("a"));
  params.b = rows<2>(call.tensor("b"));
  params.conv_weight = dense_floats(call.tensor("conv_weight"));
  params.conv_bias = floats(call.tensor("conv_bias"));
  params.a_log = floats(call.tensor("a_log"));
  params.dt_bias = dense_floats(call.tensor("dt_bias"));
  params.norm_weight = floats(call.tensor("norm_weight"));
  params.slots = slot_table(call.tensor("slots"));
  params.q_indptr = indices(call.tensor("q_indptr"));
  params.accepted = indices(call.tensor("accepted"));
  gated_delta_decode(params, call.gpu());
  write_back(call.tensor("out"), working_out);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(DECODEOPS_NAMESPACE, m) {
  define<lightning_attention_decode_op>(
      m,
      "lightning_attention_decode(Tensor(a!) out, Tensor(b!) state, Tensor q, Tensor k, Tensor v, "
      "Tensor slopes, *, Tensor? slots=None, Tensor? past_state=None) -> ()")
      .allow_alias("out", "v")
      .allow_alias("state", "past_state");
  define<gated_delta_decode_op>(
      m,
      "gated_delta_decode(Tensor(a!) out, Tensor(b!) state, Tensor(c!) conv_state, Tensor qkv, Tensor "
      "conv_weight, "
      "Tensor a, Tensor b, Tensor a_log, Tensor dt_bias, *, Tensor? conv_bias=None, Tensor? "
      "norm_weight=None, "
      "float norm_eps=1e-06, Tensor? z=None, str? activation=None, Tensor? slots=None, int null_slot=-1, "
      "Tensor? q_indptr=None, Tensor? accepted=None) -> ()");
}

}  // namespace decodeops::lightning
