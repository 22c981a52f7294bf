// Checks and views of KV caches, for every family that reads or writes them.
#pragma once

#include "binding/call.h"
#include "core/cache_write.h"

namespace decodeops::binding {

constexpr int kMaxHeads = 65535;  // A grid's outer dimensions
constexpr int kMaxHeadSize = 512;

// Returns the size of the last dimension.
int check_head_size(const Tensor& rows, int most);

// For q, or new K: floats of [tokens, heads, head_size]. Returns the head size.
int check_token_rows(const Tensor& rows, bool takes_fp8 = false);

// Checks that two caches, whose rank is already known to be right, suit each other and these token rows.
void check_caches(const Tensor& k, const Tensor& v, const Tensor& rows);
void check_cache_pair(const Tensor& k, const Tensor& v, const Tensor& rows);  // All but their head size

void check_cache_scale(const Tensor& scale, int kv_heads);

// These two take the arguments k_cache, v_cache, k, v, slots, k_scale and v_scale.
void check_cache_write(Call& call);
CacheWrite cache_write(Call& call);

}  // namespace decodeops::binding
