// Parameters and launcher of the all_reduce family. The launcher is never called with an empty message.
#pragma once

#include "core/gpu.h"
#include "core/views.h"

namespace decodeops::all_reduce {

constexpr int kMaxRanks = 8;
// A block each. Some kernels can start only on an idle multiprocessor, so where eight ranks share a GPU, the
// blocks of those that wait must leave a few idle.
constexpr int kMaxChannels = 16;
constexpr int kMaxElements = 1 << 27;  // The count must fit a stamp
constexpr int kHeaderBytes = 128;      // Of a mailbox: a cache line, so that polling leaves the payload alone

enum Fault { kLate, kDisagreed, kFaults };

struct AllReduceParams {
  void* x = nullptr;  // Dense and 16-byte aligned; summed in place
  DType dtype = DType::f32;
  int elements = 0;
  Strided<char, 3> buffers[kMaxRanks];  // Each rank's mailboxes: [channels, 2, senders], 16-byte aligned
  Strided<int, 2> faults;               // [ranks, kFaults]; may lie on the host, so it is never read
  int channels = 0;
  int payload_bytes = 0;  // Of a mailbox, after its header
  int rank = 0;
  int ranks = 0;
  bool two_shot = false;
  int64_t timeout_ns = 0;
};

void all_reduce(const AllReduceParams& params, const Gpu& gpu);

}  // namespace decodeops::all_reduce
