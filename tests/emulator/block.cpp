#include "block.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <vector>

namespace emulator {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMaxBlocks = 12;  // In a cluster, or in a grid whose blocks wait for each other
constexpr int kStackBytes = 128 * 1024;
constexpr int kSharedCapacity = 256 * 1024;
constexpr int kGuardBytes = 1024;
constexpr char kPoison = '\xFF';

struct Copy {
  void* to;
  const void* from;
  int bytes, live_bytes, group;
};

struct Product {
  std::function<void()> run;
  int group;
};

struct Fiber {
  unsigned cluster_round = 0;  // That it last arrived in
  std::unique_ptr<char[]> stack;
  jmp_buf resume;  // Unlike swapcontext, a jump makes no system call
  bool is_done = false;
  const std::function<bool()>* awaited = nullptr;
  std::deque<Copy> copies;
  std::deque<Product> products;
  int open_group = 0, open_product_group = 0;
};

struct Meeting {
  int arrived = 0;
  unsigned round = 0;
};

struct Warp {
  Meeting meeting;
  Contribution lanes[2][32];  // A lane may be one exchange ahead of the others
};

struct Block {
  alignas(1024) char shared[kSharedCapacity];
  Fiber fibers[kMaxThreads];
  Warp warps[kMaxThreads / 32];
  std::multimap<const void*, std::function<int()>> tiles;
  Meeting meetings[16];  // The whole block has the first
};

Block blocks[kMaxBlocks];
unsigned cluster_size;
Meeting cluster_meeting;
jmp_buf scheduler;
const std::function<void()>* current_kernel;

Block& block() { return blocks[block_in_cluster()]; }
Fiber& self() { return block().fibers[threadIdx.x]; }

void switch_to(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

void fiber_main() {
  for (;;) {
    switch_to(self().resume, scheduler);
    (*current_kernel)();
    self().is_done = true;
  }
}

// Gives the current thread a fresh stack, on which it waits to run kernels.
void create_fiber() {
  self().stack.reset(new char[kStackBytes]);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = self().stack.get();
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fiber_main, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

unsigned arrive(Meeting& meeting, int members) {
  const unsigned round = meeting.round;
  if (++meeting.arrived == members) meeting = {0, round + 1};
  return round;
}

void wait_for(const Meeting& meeting, unsigned round) {
  wait_until([&] { return meeting.round != round; });
}

void meet(Meeting& meeting, int members) { wait_for(meeting, arrive(meeting, members)); }

// Returns whether any of the warp's threads ran.
bool run_warp(unsigned warp) {
  bool ran = false;
  for (threadIdx.x = 32 * warp; threadIdx.x < 32 * (warp + 1); ++threadIdx.x) {
    if (self().is_done || (self().awaited && !(*self().awaited)())) continue;
    switch_to(scheduler, self().resume);
    ran = true;
  }
  return ran;
}

void reset_block(int shared_bytes) {
  for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) {
    if (!self().stack || !self().is_done) create_fiber();
    self().is_done = false;
    self().awaited = nullptr;
    self().copies.clear();
    self().products.clear();
  }
  block().tiles.clear();
  for (Meeting& meeting : block().meetings) meeting = {};
  for (Warp& warp : block().warps) warp.meeting = {};
  std::memset(block().shared, kPoison, shared_bytes + kGuardBytes);
}

void check_block(int shared_bytes) {
  if (!std::all_of(block().fibers, block().fibers + blockDim.x,
                   [](const Fiber& fiber) { return fiber.is_done; })) {
    throw std::runtime_error("emulator: the threads of a block deadlocked");
  }
  if (!block().tiles.empty()) throw std::runtime_error("emulator: a block ended with TMA copies in flight");
  const char* guard = block().shared + shared_bytes;
  if (std::count(guard, guard + kGuardBytes, kPoison) != kGuardBytes) {
    throw std::runtime_error("emulator: a write past the end of shared memory");
  }
}

// Each warp runs as far ahead of the others as it can, which exposes missing barriers.
void run_cluster(unsigned first_y, int shared_bytes) {
  const auto for_each_block = [&](auto visit) {
    for (blockIdx.y = first_y; blockIdx.y < first_y + cluster_size; ++blockIdx.y) visit();
  };
  cluster_meeting = {};
  for_each_block([&] { reset_block(shared_bytes); });
  for (bool ran = true; ran;) {
    ran = false;
    for_each_block([&] {
      for (unsigned warp = 0; warp < blockDim.x / 32; ++warp) {
        while (run_warp(warp)) ran = true;
      }
    });
  }
  for_each_block([&] { check_block(shared_bytes); });
}

}  // namespace

void run_grid(dim3 grid, int cluster_blocks, int threads, int shared_bytes,
              const std::function<void()>& kernel) {
  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  gridDim = grid;
  blockDim = dim3(threads);
  cluster_size = cluster_blocks;
  current_kernel = &kernel;
  for (blockIdx.z = 0; blockIdx.z < grid.z; ++blockIdx.z) {
    for (unsigned y = 0; y < grid.y; y += cluster_size) {
      for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) run_cluster(y, shared_bytes);
    }
  }
}

int block_in_cluster() { return blockIdx.y % cluster_size; }
char* shared_memory() { return block().shared; }
char* shared_memory_of(int cluster_block) { return blocks[cluster_block].shared; }

void sync_block() { sync_group(0, blockDim.x); }
void sync_group(int id, int threads) { meet(block().meetings[id], threads); }
void arrive_at_group(int id, int threads) { arrive(block().meetings[id], threads); }
void arrive_at_cluster() { self().cluster_round = arrive(cluster_meeting, cluster_size * blockDim.x); }
void wait_for_cluster() { wait_for(cluster_meeting, self().cluster_round); }
void sync_cluster() { arrive_at_cluster(), wait_for_cluster(); }

void wait_until(const std::function<bool()>& condition) {
  if (condition()) return;
  self().awaited = &condition;
  switch_to(self().resume, scheduler);
  self().awaited = nullptr;
}

const Contribution* exchange(const Contribution& mine) {
  Warp& warp = block().warps[threadIdx.x / 32];
  Contribution* lanes = warp.lanes[warp.meeting.round % 2];
  lanes[threadIdx.x % 32] = mine;
  meet(warp.meeting, 32);
  return lanes;
}

void start_copy(void* to, const void* from, int bytes, int live_bytes) {
  if ((reinterpret_cast<uintptr_t>(to) | (live_bytes ? reinterpret_cast<uintptr_t>(from) : 0)) % bytes)
    __builtin_trap();
  std::memset(to, kPoison, bytes);
  self().copies.push_back({to, from, bytes, live_bytes, self().open_group});
}

void commit_copies() { ++self().open_group; }

void finish_copies(int pending_groups) {
  for (auto& copies = self().copies;
       !copies.empty() && copies.front().group < self().open_group - pending_groups; copies.pop_front()) {
    const Copy& copy = copies.front();
    std::memset(copy.to, 0, copy.bytes);
    if (copy.live_bytes) std::memcpy(copy.to, copy.from, copy.live_bytes);
  }
}

void queue_tile(int cluster_block, const void* barrier, std::function<int()> copy) {
  blocks[cluster_block].tiles.emplace(barrier, std::move(copy));
}

int land_tiles(const void* barrier) {
  int bytes = 0;
  while (const auto tile = block().tiles.extract(barrier)) bytes += tile.mapped()();
  return bytes;
}

void queue_product(std::function<void()> product) {
  self().products.push_back({std::move(product), self().open_product_group});
}

void commit_products() { ++self().open_product_group; }

void finish_products(int pending_groups) {
  for (auto& products = self().products;
       !products.empty() && products.front().group < self().open_product_group - pending_groups;
       products.pop_front()) {
    products.front().run();
  }
}

}  // namespace emulator
