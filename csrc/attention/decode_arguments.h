// The arguments that every decode op takes under the same names: their checks, and their views for kernels.
#pragma once

#include "attention/kernels.h"
#include "binding/call.h"

namespace decodeops::attention {

// Works out the requests, and how q's tokens are divided among them.
void check_requests(binding::Call& call, const binding::Tensor& q, DecodeParams& params);

// Checks the table against the requests, and a cache whose first dimensions are [pages, page_size].
void check_page_table(binding::Call& call, const binding::Tensor& cache, DecodeParams& params);

// Reads sm_scale, which defaults to head_size^-0.5, lse_base2 and batch_invariant.
void check_softmax(const binding::Call& call, DecodeParams& params);

// May replace q with a copy that the kernels can read.
Rows<2> query_rows(binding::Call& call, binding::Tensor& q, const DecodeParams& params);

// Allocates the results, and fills in their views and those of q and the requests. Returns whether there is
// anything to compute.
bool bind_rows(binding::Call& call, binding::Tensor& q, DecodeParams& params);

void bind_page_table(binding::Call& call, DecodeParams& params);

Rows<3> cache_rows(const binding::Tensor& cache);

}  // namespace decodeops::attention
