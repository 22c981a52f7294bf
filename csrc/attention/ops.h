// The bodies of the attention family's ops, and the checks that they share.
#pragma once

#include "binding/call.h"

namespace decodeops::attention {

void flash_decode_op(binding::Call& call);
void gqa_paged_decode_op(binding::Call& call);
void merge_state_op(binding::Call& call);
void merge_states_op(binding::Call& call);
void append_kv_op(binding::Call& call);

constexpr int kMaxHeads = 65535;  // A grid's outer dimensions

// An op's results, in the order of its schema.
constexpr size_t kOut = 0;
constexpr size_t kLse = 1;

// For q, or new K: floats of [tokens, heads, head_size]. Returns the head size.
int check_token_rows(const binding::Tensor& rows);

// Checks that two caches, whose rank is already known to be right, suit each other and these token rows.
void check_caches(const binding::Tensor& k, const binding::Tensor& v, const binding::Tensor& rows);

void check_cache_scale(const binding::Tensor& scale, int kv_heads);

// Checks an out form's `out` against `model`, and its `lse` against that shape.
void check_destinations(const binding::Call& call, const binding::Tensor& model, binding::Dims lse_shape,
                        const char* lse_layout);

}  // namespace decodeops::attention
