// Checks that several ops of the attention family share.
#include "binding/checks.h"

#include "attention/ops.h"
#include "binding/to_views.h"

namespace decodeops::attention {

using namespace binding;

constexpr int kHeadSizeStep = 8;
constexpr int kMaxHeadSize = 512;

int check_token_rows(const Tensor& rows) {
  expect_float(rows);
  expect_rank(rows, 3, "[tokens, heads, head_size]");
  expect_count(rows, "heads", rows.size(1), 1, kMaxHeads);
  const int64_t head_size = rows.size(2);
  if (head_size == 0 || head_size > kMaxHeadSize || head_size % kHeadSizeStep != 0) {
    rows.label().must_be("of a head size that is a positive multiple of ", kHeadSizeStep, " up to ",
                         kMaxHeadSize, ", got ", rows.shape());
  }
  return static_cast<int>(head_size);
}

void check_caches(const Tensor& k, const Tensor& v, const Tensor& rows) {
  const bool takes_fp8 = rows.type() != Type::f32;
  const bool holds_fp8 = k.type() == Type::e4m3 || k.type() == Type::e5m2;
  if (k.type() != rows.type() && !(takes_fp8 && holds_fp8)) {
    k.label().must_be(rows.type(), takes_fp8 ? ", float8_e4m3fn or float8_e5m2" : "", " when ",
                      rows.label().argument, " is ", rows.type(), ", got ", k.type(),
                      k.type() == Type::u8 ? "; .view() raw bytes as the FP8 dtype that they hold" : "");
  }
  if (k.size(-1) != rows.size(-1)) {
    k.label().must_be("of head size ", rows.size(-1), " as ", rows.label().argument, " is, got ", k.shape());
  }
  expect_type_of(v, k);
  if (!v.shape().equals(k.shape())) {
    v.label().must_be("of shape ", k.shape(), " as ", k.label().argument, " is, got ", v.shape());
  }
  const int alignment = holds_fp8 ? kVectorBytes / 2 : kVectorBytes;
  expect_aligned_rows(k, alignment);
  expect_aligned_rows(v, alignment);
}

void check_cache_scale(const Tensor& scale, int kv_heads) {
  expect_float(scale);
  if (scale.elements() != 1) expect_shape(scale, {kv_heads}, "[1] or [kv_heads]");
}

void check_destinations(const Call& call, const Tensor& model, Dims lse_shape, const char* lse_layout) {
  const Tensor& out = call.destination(kOut);
  expect_type_of(out, model);
  expect_shape(out, model.shape(), "[tokens, heads, head_size]");
  expect_writable(out);
  if (!out.has_rows_aligned_to(1)) {
    out.label().must_be("laid out with an innermost stride of 1, got strides ", out.strides());
  }
  const Tensor& lse = call.destination(kLse);
  expect_type(lse, {Type::f32});
  expect_shape(lse, lse_shape, lse_layout);
  expect_writable(lse);
}

}  // namespace decodeops::attention
