// Which keys of a paged cache each query token sees, where each token has a length of its own.
#pragma once

#include "core/views.h"

namespace decodeops {

constexpr int kPageSizeStep = 16;  // Pages hold a multiple of so many keys

struct TokenTable {
  Indices lengths;     // [tokens]. Without it, every token has max_length keys
  int max_length = 0;  // A length that is larger, or negative, is bad
  IndexRows pages;     // [requests, width]; optional
  int tokens = 0;
  int request_tokens = 1;  // So many neighbouring tokens share a row of `pages`
  int page_size = kPageSizeStep;
};

}  // namespace decodeops
