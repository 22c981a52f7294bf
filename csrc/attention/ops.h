// The checks that the attention ops share, among themselves and with other families. Each also makes the
// views of what it has checked, if the call runs kernels.
#pragma once

#include "attention/kernels.h"
#include "binding/attention.h"
#include "binding/caches.h"
#include "binding/call.h"

namespace decodeops::attention {

Indices check_indices(binding::Call& call, const char* name, binding::Dims shape, const char* layout);

// Of kv_indptr and kv_indices, for a cache whose first dimensions are [pages, page_size].
void check_page_table(binding::Call& call, const binding::Tensor& cache, DecodeParams& params,
                      const char* lengths = "seq_lens");

int expect_window(const binding::Call& call);

}  // namespace decodeops::attention
