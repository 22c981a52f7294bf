// What the launchers of the attention kernels share: the call, its splits, and their merge.
#pragma once

#include "attention/request.cuh"

namespace decodeops::attention {

DecodeCall derive_call(const DecodeParams& params);

// Fills in how the keys are shared out, and allocates the partial results.
void plan_splits(DecodeCall& call, int blocks_per_worker, const Gpu& gpu);

// Launches the second kernel, if any request can have been split.
void merge_splits(const DecodeCall& call, const Gpu& gpu);

}  // namespace decodeops::attention
