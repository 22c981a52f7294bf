// The bodies of the attention family's ops, and the checks that they share.
#pragma once

#include "attention/kernels.h"
#include "binding/attention.h"
#include "binding/caches.h"
#include "binding/call.h"

namespace decodeops::attention {

void flash_decode_op(binding::Call& call);
void gqa_paged_decode_op(binding::Call& call);
void mla_paged_decode_op(binding::Call& call);
void merge_state_op(binding::Call& call);
void merge_states_op(binding::Call& call);
void append_kv_op(binding::Call& call);

// Of kv_indptr and kv_indices, for a cache whose first dimensions are [pages, page_size].
void check_page_table(binding::Call& call, const binding::Tensor& cache, DecodeParams& params);
void bind_page_table(binding::Call& call, DecodeParams& params);

// check_out_and_lse, for kernels that write whole rows.
void check_destinations(const binding::Call& call, const binding::Tensor& model, binding::Dims lse_shape,
                        const char* lse_layout);

}  // namespace decodeops::attention
