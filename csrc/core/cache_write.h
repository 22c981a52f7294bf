// New keys and values, and their place in a KV cache: the arguments of every op that writes one.
#pragma once

#include "core/views.h"

namespace decodeops {

struct CacheWrite {
  Rows<2> k, v;              // [tokens, kv_heads, head_size]; rows 16-byte aligned
  Rows<3> k_cache, v_cache;  // [page_count, page_size, kv_heads, head_size]; rows aligned to 8 elements
  Indices slots;             // [tokens]: page * page_size + position in the page
  Floats k_scale, v_scale;   // [kv_heads]; optional
  int64_t tokens = 0;
  int page_count = 0;
  int page_size = 0;
  int kv_heads = 0;
  int head_size = 0;
};

}  // namespace decodeops
