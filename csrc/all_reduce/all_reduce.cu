// all_reduce. The message is cut into tiles, which are dealt out to the channels.
//
// In one shot, every rank gets every rank's tile and adds them up. In two, a tile has a part for each rank,
// which adds up that part alone and hands out the sum: a meeting more, for 2 / ranks of the traffic. Either
// way the terms are added in fp32 in the order of the ranks, so all ranks and both ways give the same bits.
#include <algorithm>

#include "all_reduce/channel.cuh"
#include "core/dispatch.h"
#include "device/launch.cuh"
#include "device/warp.cuh"

namespace decodeops::all_reduce {
namespace {

constexpr int kThreads = 512;
constexpr int kBlocksPerMultiprocessor = 2;
constexpr int kLoadsInFlight = 4;
constexpr int kVectorBytes = sizeof(uint4);

// Sizes count vectors.
struct Call : AllReduceParams {
  int vectors = 0;
  Divisor part;  // What one rank sends another in a step
  int tile = 0;
};

// A run of x's vectors. The last vector of x may be short, and is then padded with zeros.
struct Tile {
  uint4* data;
  int bytes;

  __device__ int size() const { return ceil_div(bytes, kVectorBytes); }

  __device__ uint4 load(int i) const {
    if ((i + 1) * kVectorBytes <= bytes) return data[i];
    uint32_t words[4] = {};
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      if (has_half_word(i, j)) words[j / 2] |= uint32_t{half_words(i)[j]} << j % 2 * 16;
    }
    return {words[0], words[1], words[2], words[3]};
  }

  __device__ void store(int i, uint4 vector) const {
    if ((i + 1) * kVectorBytes <= bytes) {
      data[i] = vector;
      return;
    }
    const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      if (has_half_word(i, j)) half_words(i)[j] = static_cast<uint16_t>(words[j / 2] >> j % 2 * 16);
    }
  }

  __device__ bool has_half_word(int i, int j) const { return i * kVectorBytes + 2 * j < bytes; }
  __device__ uint16_t* half_words(int i) const { return reinterpret_cast<uint16_t*>(data + i); }
};

// store(i, load(i)) for every i below `count`, by the whole block.
template <class Load, class Store>
__device__ inline void move_vectors(int count, Load load, Store store) {
  for (int first = threadIdx.x; first < count; first += kLoadsInFlight * kThreads) {
    uint4 vectors[kLoadsInFlight] = {};
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j) {
      if (first + j * kThreads < count) vectors[j] = load(first + j * kThreads);
    }
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j) {
      if (first + j * kThreads < count) store(first + j * kThreads, vectors[j]);
    }
  }
}

// A vector's elements. Of fp32 there are only four.
template <DType kDType>
__device__ inline Octet widen(uint4 vector) {
  if (kDType != DType::f32) return unpack_octet(vector, kDType);
  const float4 x = bits_as<float4>(vector);
  return {{x.x, x.y, x.z, x.w}};
}

template <DType kDType>
__device__ inline uint4 narrow(const Octet& x) {
  return kDType == DType::f32 ? bits_as<uint4>(float4{x[0], x[1], x[2], x[3]}) : pack_octet(x, kDType);
}

template <DType kDType>
__device__ inline uint4 sum_inboxes(const Channel& channel, int ranks, int i) {
  uint4 terms[kMaxRanks] = {};
#pragma unroll
  for (int sender = 0; sender < kMaxRanks; ++sender) {
    if (sender < ranks) terms[sender] = __ldcg(channel.inbox(sender) + i);
  }
  Octet sum = widen<kDType>(terms[0]);
#pragma unroll
  for (int sender = 1; sender < kMaxRanks; ++sender) {
    if (sender >= ranks) break;
    const Octet term = widen<kDType>(terms[sender]);
#pragma unroll
    for (int j = 0; j < 8; ++j) sum[j] += term[j];
  }
  return narrow<kDType>(sum);
}

__device__ inline void send_to_all(const Channel& channel, int ranks, int i, uint4 vector) {
#pragma unroll 1
  for (int receiver = 0; receiver < ranks; ++receiver) channel.outbox(receiver)[i] = vector;
}

// This and the next return whether every rank came.
template <DType kDType>
__device__ inline bool reduce_in_one_shot(const Call& call, Channel& channel, Tile tile) {
  move_vectors(
      tile.size(), [&](int i) { return tile.load(i); },
      [&](int i, uint4 vector) { send_to_all(channel, call.ranks, i, vector); });
  if (!channel.meet()) return false;
  for (int i = threadIdx.x; i < tile.size(); i += kThreads) {
    tile.store(i, sum_inboxes<kDType>(channel, call.ranks, i));
  }
  return true;
}

template <DType kDType>
__device__ inline bool reduce_in_two_shots(const Call& call, Channel& channel, Tile tile) {
  const auto owner = [&](int i) { return call.part.divide(i); };
  const auto place = [&](int i) { return i - owner(i) * call.part.value; };
  move_vectors(
      tile.size(), [&](int i) { return tile.load(i); },
      [&](int i, uint4 vector) { channel.outbox(owner(i))[place(i)] = vector; });
  if (!channel.meet()) return false;
  const int owned = min(call.part.value, tile.size() - call.rank * call.part.value);
  for (int i = threadIdx.x; i < owned; i += kThreads) {
    send_to_all(channel, call.ranks, i, sum_inboxes<kDType>(channel, call.ranks, i));
  }
  if (!channel.meet()) return false;
  move_vectors(
      tile.size(), [&](int i) { return __ldcg(channel.inbox(owner(i)) + place(i)); },
      [&](int i, uint4 vector) { tile.store(i, vector); });
  return true;
}

// It never lets the next kernel start early. Where ranks share a GPU, that kernel's waiting blocks could take
// the room of a rank that this one is waiting for.
template <DType kDType>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    all_reduce_kernel(const __grid_constant__ Call call) {
  warm_parameters(call);
  wait_for_prior_kernels();
  Channel channel(call);
  bool works = channel.works();
  for (int first = blockIdx.x * call.tile; first < call.vectors; first += call.channels * call.tile) {
    const int bytes_left = call.elements * bytes_of(kDType) - first * kVectorBytes;
    const Tile tile = {static_cast<uint4*>(call.x) + first, min(call.tile * kVectorBytes, bytes_left)};
    if (works) {
      works = call.two_shot ? reduce_in_two_shots<kDType>(call, channel, tile)
                            : reduce_in_one_shot<kDType>(call, channel, tile);
    }
    if (works) continue;
    for (int i = threadIdx.x; i < tile.size(); i += kThreads) tile.store(i, {~0u, ~0u, ~0u, ~0u});  // NaN
  }
}

}  // namespace

void all_reduce(const AllReduceParams& params, const Gpu& gpu) {
  const int vectors = ceil_div(params.elements * bytes_of(params.dtype), kVectorBytes);
  const int parts_in_tile = params.two_shot ? params.ranks : 1;
  // A tile for each channel if the mailboxes allow it, but no part too small for a warp.
  const int even_part = round_up(ceil_div(vectors, params.channels * parts_in_tile), kWarpSize);
  const int part = std::min(even_part, params.payload_bytes / kVectorBytes);
  const Call call = {params, vectors, Divisor(part), part * parts_in_tile};
  const dim3 grid(std::min(params.channels, ceil_div(vectors, call.tile)));
  with_float_type(params.dtype, [&](auto dtype) {
    launch<all_reduce_kernel<decltype(dtype)::value>>(gpu, {grid, kThreads, Channel::kSharedBytes}, call);
  });
}

}  // namespace decodeops::all_reduce
