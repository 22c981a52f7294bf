#include "binding/attention.h"

#include <cmath>

#include "binding/checks.h"

namespace decodeops::binding {

void check_out_and_lse(const Call& call, const Tensor& model, Dims lse_shape, const char* lse_layout) {
  const Tensor &out = call.destination(kOut), &lse = call.destination(kLse);
  model.type() == Type::e4m3 ? expect_type(out, {result_type(model)}) : expect_type_of(out, model);
  expect_shape_of(out, model);
  expect_type(lse, {Type::f32});
  expect_shape(lse, lse_shape, lse_layout);
}

void check_head_groups(const Tensor& q, const Tensor& k, int kv_heads) {
  if (q.size(-2) % kv_heads != 0) {
    q.label().must_be("of a number of heads that is a multiple of ", k.label(), "'s ", kv_heads, ", got ",
                      q.size(-2));
  }
}

float expect_sm_scale(const Call& call, int head_size) {
  const double given = call.real("sm_scale").value_or(1 / std::sqrt(head_size));
  const auto scale = static_cast<float>(given);
  if (!std::isfinite(scale)) call.label("sm_scale").must_be("finite in float32, got ", given);
  return scale;
}

float expect_soft_cap(const Call& call) {
  const std::optional<double> given = call.real("soft_cap");
  if (!given) return 0;
  const auto cap = static_cast<float>(*given);
  if (cap < 0 || !std::isnormal(cap) || *given > 1e30) {
    call.label("soft_cap").must_be("positive in float32 and at most 1e30, got ", *given);
  }
  return cap;
}

}  // namespace decodeops::binding
