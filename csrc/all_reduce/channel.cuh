// A channel joins one block of each rank. In a step, every block writes to its own mailbox at each rank,
// stamps them, and waits for the stamps on its own rank's. So data is only ever pushed, and all reads are
// local.
//
// Steps alternate between two sets of mailboxes. That is enough: a rank stamps step n + 1 after it has read
// step n, and nobody writes step n + 2 before seeing that stamp. The count of steps lives in the stamps
// themselves, so a replayed graph carries on from wherever the channel is.
#pragma once

#include "all_reduce/kernels.h"
#include "device/memory.cuh"
#include "device/peer_memory.cuh"

namespace decodeops::all_reduce {

// Written and read as one word.
struct Stamp {
  uint32_t step;       // Wraps around
  uint32_t signature;  // Of the call, on which the ranks must agree
};

struct Header {
  uint64_t stamp;
  // 0, or 1 + the fault, and only in a rank's first mailbox to itself. Having given up, it sends nothing
  // more: a rank that comes late might still be reading.
  int given_up;
};

class Channel {
 public:
  static constexpr int kSharedBytes = sizeof(int);

  // This and meet() are for the whole block.
  __device__ explicit Channel(const AllReduceParams& params) : p_(params) {
    const uint32_t even = bits_as<Stamp>(header(p_.rank, 0, p_.rank).stamp).step;
    const uint32_t odd = bits_as<Stamp>(header(p_.rank, 1, p_.rank).stamp).step;
    if (threadIdx.x == 0) is_broken() = __ldcg(&given_up());
    step_ = odd == even + 1 ? odd : even;
    __syncthreads();
  }

  __device__ bool works() const { return !is_broken(); }

  // Where to write for the next meeting, and where to read after the last one.
  __device__ uint4* outbox(int receiver) const { return payload(receiver, step_ + 1, p_.rank); }
  __device__ const uint4* inbox(int sender) const { return payload(p_.rank, step_, sender); }

  // Delivers the outboxes and waits for the inboxes. Returns whether they all came.
  __device__ bool meet() {
    const Stamp stamp = {++step_, signature()};
    const int peer = threadIdx.x;
    __syncthreads();
    if (peer < p_.ranks) release_to_peers(&header(peer, step_, p_.rank).stamp, bits_as<uint64_t>(stamp));
    __syncwarp();
    if (peer < p_.ranks) await(peer, stamp);
    __syncthreads();
    return works();
  }

 private:
  __device__ void await(int sender, Stamp expected) {
    const uint64_t* word = &header(p_.rank, step_, sender).stamp;
    const int64_t start = nanoseconds();
    for (bool has_time = true; has_time;) {
      has_time = nanoseconds() - start < p_.timeout_ns;  // So the last look comes after the deadline
      const Stamp stamp = bits_as<Stamp>(acquire_from_peers(word));
      if (stamp.step == expected.step) {
        if (stamp.signature != expected.signature) give_up(sender, kDisagreed);
        return;
      }
      // A sender with a shorter message may never use this channel. Another has then seen the cause.
      if (__ldcg(&given_up()) == 1 + kDisagreed) {
        is_broken() = 1;
        return;
      }
    }
    give_up(sender, kLate);
  }

  __device__ void give_up(int sender, Fault fault) {
    element_at(p_.faults, sender, fault) = 1;
    given_up() = 1 + fault;
    is_broken() = 1;
  }

  __device__ uint32_t signature() const {
    return p_.elements << 3 | static_cast<int>(p_.dtype) << 1 | p_.two_shot;
  }

  __device__ char* mailbox(int receiver, uint32_t step, int sender) const {
    return &element_at(p_.buffers[receiver], blockIdx.x, step % 2, sender);
  }
  __device__ Header& header(int receiver, uint32_t step, int sender) const {
    return at<Header>(mailbox(receiver, step, sender));
  }
  __device__ uint4* payload(int receiver, uint32_t step, int sender) const {
    return &at<uint4>(mailbox(receiver, step, sender) + kHeaderBytes);
  }
  __device__ int& given_up() const {
    return at<Header>(&element_at(p_.buffers[p_.rank], 0, 0, p_.rank)).given_up;
  }
  __device__ static int& is_broken() { return at<int>(dynamic_shared()); }

  const AllReduceParams& p_;
  uint32_t step_;
};

}  // namespace decodeops::all_reduce
