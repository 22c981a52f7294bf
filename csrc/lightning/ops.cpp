// Schema and checks of the lightning family.
#include "binding/caches.h"
#include "binding/checks.h"
#include "binding/in_place.h"
#include "binding/registry.h"
#include "binding/to_views.h"
#include "lightning/kernels.h"

namespace decodeops::lightning {
namespace {

using namespace binding;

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
  expect_indices(slots);
  expect_shape(slots, {params.batch}, "[batch]");
  expect_rank(state, 4, layout);
  params.slot_count = slots ? expect_count(state, "slots", state.size(0), 0, kMaxInt) : params.batch;
  for (const Tensor* tensor : {&state, &past_state}) {
    expect_type(*tensor, {Type::f32});
    expect_shape(*tensor, {params.slot_count, params.heads, params.key_size, params.value_size}, layout);
    expect_aligned_rows(*tensor, kVectorBytes);
  }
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
  params.slots = indices(call.tensor("slots"));
  lightning_attention_decode(params, call.gpu());
  write_back(out, working_out);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(DECODEOPS_NAMESPACE, m) {
  define<lightning_attention_decode_op>(
      m,
      "lightning_attention_decode(Tensor(a!) out, Tensor(b!) state, Tensor q, Tensor k, Tensor v, "
      "Tensor slopes, *, Tensor? slots=None, Tensor? past_state=None) -> ()")
      .allow_alias("out", "v")
      .allow_alias("state", "past_state");
}

}  // namespace decodeops::lightning
