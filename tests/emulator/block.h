// Runs a block's threads as fibers, one at a time, switching only where a thread must wait for others.
#pragma once

#include <vector_types.h>

#include <cstdint>
#include <functional>

inline uint3 threadIdx, blockIdx;
inline dim3 blockDim, gridDim;

namespace emulator {

// Throws if the threads of a block deadlock.
void run_grid(dim3 grid, int cluster_blocks, int threads, int shared_bytes,
              const std::function<void()>& kernel);

int block_in_cluster();
char* shared_memory();  // Starts out as NaN in every format
char* shared_memory_of(int cluster_block);
void sync_block();
void sync_group(int id, int threads);
void arrive_at_group(int id, int threads);
void arrive_at_cluster();
void wait_for_cluster();
void sync_cluster();

// Lets other threads run until the condition holds.
void wait_until(const std::function<bool()>& condition);

// Every lane of the warp contributes, and gets all contributions. They last until its next exchange.
struct Contribution {
  alignas(8) char bytes[24];
};
const Contribution* exchange(const Contribution& mine);

// An asynchronous copy poisons its target at once, and delivers only when the thread waits for it.
void start_copy(void* to, const void* from, int bytes, int live_bytes);
void commit_copies();
void finish_copies(int pending_groups);

// TMA copies wait for their barrier. Each returns its number of bytes, and land_tiles() their sum.
void queue_tile(int cluster_block, const void* barrier, std::function<int()> copy);
int land_tiles(const void* barrier);

// A thread's part of a wgmma runs only when it waits for it.
void queue_product(std::function<void()> product);
void commit_products();
void finish_products(int pending_groups);

// Otherwise the pretend GPU is one from before Hopper: no TMA, wgmma or clusters, and 99 KB for a block.
inline bool is_hopper = true;

}  // namespace emulator
