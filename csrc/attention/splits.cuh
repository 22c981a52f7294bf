// What the launchers of the attention kernels share: cutting up the work, and merging its parts.
#pragma once

#include "attention/request.cuh"

namespace decodeops::attention {

// Cuts long queries into pieces. Returns how many blocks, of `block_rows` rows each, share a piece's rows.
int plan_pieces(DecodeCall& call, int block_rows);

// For a block that takes as long over a part of a step as over all of it: makes the schedule count steps.
void plan_whole_steps(DecodeCall& call, int blocks_per_worker, const DeviceFacts& device);

// Fills in how the keys are shared out, and allocates the partial results.
void plan_splits(DecodeCall& call, int blocks_per_worker, const Gpu& gpu);

// Launches the second kernel, if any request can have been split.
void merge_splits(const DecodeCall& call, const Gpu& gpu);

// Each is instantiated in a file for each dtype, so that they compile in parallel.
template <class Cache>
void launch_few_rows(DecodeCall& call, const Gpu& gpu);
template <class Cache, bool kFp8Scores = false>
void launch_many_rows(DecodeCall& call, const Gpu& gpu);

}  // namespace decodeops::attention
