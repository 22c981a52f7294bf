// Checks for every family that attends.
#pragma once

#include "binding/call.h"

namespace decodeops::binding {

// An op's results, in the order of its schema.
constexpr size_t kOut = 0;
constexpr size_t kLse = 1;

// FP8 queries give bf16.
inline Type result_type(const Tensor& q) { return q.type() == Type::e4m3 ? Type::bf16 : q.type(); }

// Checks an out form's `out` against `model`, and its `lse` against that shape.
void check_out_and_lse(const Call& call, const Tensor& model, Dims lse_shape, const char* lse_layout);

// Checks that the query heads fall into whole groups, one for each head of k.
void check_head_groups(const Tensor& q, const Tensor& k, int kv_heads);

// The argument sm_scale, or head_size^-0.5 for None.
float expect_sm_scale(const Call& call, int head_size);

// The argument soft_cap, or 0 for None.
float expect_soft_cap(const Call& call);

}  // namespace decodeops::binding
