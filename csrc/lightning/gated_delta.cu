// gated_delta_decode. The state is read once and written once, and all else is small beside it.
//
// A row of the state meets only its own element of v, so a block takes the rows of one head, or a part of
// them. While the first rows travel to shared memory, one warp each works out q, k, v and the gates. Eight
// lanes then take a row through all the request's tokens, and the norm comes last.
//
// The heads of a key head all read its convolution state, which is shifted in place. So their blocks form a
// cluster, or else one block takes them in turn. Sums have the same order however the work is divided.
#include <algorithm>

#include "core/dispatch.h"
#include "core/early_start.h"
#include "lightning/delta_inputs.cuh"

namespace decodeops::lightning {
namespace {

constexpr int kThreads = kWarps * kWarpSize;
constexpr int kRowOctets = 2;  // Of a lane
constexpr int kRowLanes = kMaxDeltaSize / 8 / kRowOctets;
constexpr int kRowsAcross = kThreads / kRowLanes;  // The rows that a block's threads cover side by side
constexpr int kOwnRows = 2;                        // That a thread updates at once
constexpr int kStepRows = kOwnRows * kRowsAcross;
constexpr int kBlocksPerMultiprocessor = 4;  // As far as registers go
constexpr int kMaxSplits = 4;                // Of a head's rows

// A lane's columns of a row.
using Columns = Octet[kRowOctets];

// A thread's part of the state, a step at a time. The lanes of a row take turns at its 16-byte vectors. These
// pass through a ring in shared memory, where no other thread touches them.
template <DType kDType>
class OwnState {
 public:
  static constexpr int kWidth = 16 / bytes_of(kDType), kVectors = 8 * kRowOctets / kWidth;
  static constexpr int kStepBytes = kOwnRows * kVectors * kThreads * 16, kStages = kRingBytes / kStepBytes;

  __device__ OwnState(const Call& call, const Slab& slab)
      : call_(call),
        row_bytes_(kRowsAcross * bytes_of(kDType) * call.state.stride[2]),
        first_slot_(pinned(typed_row_at<kDType>(call.state, 0, slab.head, slab.first_row + row(0, 0)) +
                           lane() * 16)) {}

  __device__ static uint32_t lane() { return threadIdx.x % kRowLanes; }
  __device__ static int row(int step, int r) {
    return step * kStepRows + r * kRowsAcross + threadIdx.x / kRowLanes;
  }

  // Steps are requested in order. What the state lacks of a whole one arrives as zeros.
  __device__ void request(int step) {
    if (step * kStepRows < call_.block_rows) {
      // The shuffle hides from ptxas what the lanes have in common: see stream_async().
      const SharedAddress to = from_lane(held(step), lane_id());
#pragma unroll
      for (int r = 0; r < kOwnRows; ++r, next_ += row_bytes_) {
#pragma unroll
        for (int j = 0; j < kVectors; ++j)
          stream_async(to + place(r, j), next_ + j * kRowLanes * 16, has_vector(step, r, j));
      }
    }
    commit_copies();
  }

  __device__ void start(uint32_t slot) {
    next_ = in_slot(slot);
#pragma unroll 1
    for (int step = 0; step < kStages; ++step) request(step);
  }

  __device__ void take(int step, Columns (&rows)[kOwnRows]) {
    wait_for_copies<kStages - 1>();
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      uint4 vectors[kVectors];
#pragma unroll
      for (int j = 0; j < kVectors; ++j) vectors[j] = load_shared(held(step) + place(r, j));
#pragma unroll
      for (int i = 0; i < kRowOctets; ++i) rows[r][i] = load_octet(vectors, i, kDType);
    }
    request(step + kStages);
  }

  // Nowhere if the slot is negative.
  __device__ void store(uint32_t step, const Columns (&rows)[kOwnRows], int slot) const {
    char* home = pinned(in_slot(slot) + step * (kOwnRows * row_bytes_));
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r, home += row_bytes_) {
      float4 vectors[kVectors];
#pragma unroll
      for (int i = 0; i < kRowOctets; ++i) store_octet(vectors, i, kDType, rows[r][i]);
#pragma unroll
      for (int j = 0; j < kVectors; ++j) {
        if (slot >= 0 && has_vector(step, r, j))
          store_evict_first(&at<float>(home + j * kRowLanes * 16), vectors[j]);
      }
    }
  }

  __device__ static void round(Columns& x) {
    if constexpr (kDType != DType::f32) {
#pragma unroll
      for (Octet& octet : x) octet = unpack_octet(pack_octet(octet, kDType), kDType);
    }
  }

  // The same columns of a row of floats.
  __device__ static void load_columns(Columns& x, const float* row) {
#pragma unroll
    for (int i = 0; i < kRowOctets; ++i) {
      const float4 vectors[2] = {at<float4>(row + column(8 * i)), at<float4>(row + column(8 * i + 4))};
      x[i] = load_octet(vectors, 0, DType::f32);
    }
  }

 private:
  __device__ static int column(int i) { return (lane() + i / kWidth * kRowLanes) * kWidth + i % kWidth; }
  __device__ static int place(int r, int j) { return (r * kVectors + j) * kThreads * 16; }
  __device__ static SharedAddress held(uint32_t step) {
    return shared_address(shared().ring) + step % kStages * kStepBytes + threadIdx.x * 16;
  }

  __device__ bool has_vector(int step, int r, int j) const {
    return row(step, r) < call_.block_rows && column(j * kWidth) < call_.key_size;
  }
  __device__ char* in_slot(uint32_t slot) const {
    return first_slot_ + slot * (bytes_of(kDType) * call_.state.stride[0]);
  }

  const Call& call_;
  const int64_t row_bytes_;  // From one of a thread's rows to the next
  char* const first_slot_;
  const char* next_ = nullptr;
};

// Of each of a thread's rows with a row of floats.
__device__ inline void dot_rows(float (&sums)[kOwnRows], const Columns (&rows)[kOwnRows], const Columns& x) {
#pragma unroll
  for (int r = 0; r < kOwnRows; ++r) {
    float parts[kRowOctets] = {};
#pragma unroll
    for (int i = 0; i < 8 * kRowOctets; ++i)
      parts[i / 8] = fmaf(rows[r][i / 8][i % 8], x[i / 8][i % 8], parts[i / 8]);
    sums[r] = sum_lanes<1, kRowLanes>(parts[0] + parts[1]);
  }
}

// Takes each step's rows through all the tokens. Each starts from the rounded state, as in a call of its own.
template <DType kDType>
__device__ inline void advance(const Call& call, const Request& request, const Slab& slab,
                               OwnState<kDType>& own) {
  using Own = OwnState<kDType>;
  Columns q, k, decay, rows[kOwnRows];
  float beta;
  int slot;
  const auto read_token = [&](int t) {
    const Token& token = token_at(t);
    Own::load_columns(decay, token.decay), Own::load_columns(k, token.qkv[kK]),
        Own::load_columns(q, token.qkv[kQ]);
    beta = token.beta, slot = from_lane(request.token_slot, t);
  };
  read_token(0);
  own.take(0, rows);
#pragma unroll 1
  for (int step = 0, t = 0;;) {
    Token& token = token_at(t);
    float sums[kOwnRows];
#pragma unroll
    for (Columns& row : rows) {
#pragma unroll
      for (int i = 0; i < 8 * kRowOctets; ++i)
        row[i / 8][i % 8] = __fmul_rn(row[i / 8][i % 8], decay[i / 8][i % 8]);
    }
    dot_rows(sums, rows, k);
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      const float delta = beta * (token.qkv[kV][Own::row(step, r)] - sums[r]);
#pragma unroll
      for (int i = 0; i < 8 * kRowOctets; ++i)
        rows[r][i / 8][i % 8] = fmaf(delta, k[i / 8][i % 8], rows[r][i / 8][i % 8]);
    }
    dot_rows(sums, rows, q);
    own.store(step, rows, slot);
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      if (Own::lane() == 0 && Own::row(step, r) < call.block_rows)
        token.outputs[slab.first_row + Own::row(step, r)] = sums[r];
    }
    if (++t < request.tokens) {
#pragma unroll
      for (Columns& row : rows) Own::round(row);
    } else {
      if (++step * kStepRows >= call.block_rows) return;
      t = 0, own.take(step, rows);
    }
    if (request.tokens > 1) read_token(t);
  }
}

// The norm needs the whole head, so the blocks that split it send each other their outputs.
__device__ inline void send_outputs(const Call& call, const Request& request, const Slab& slab) {
  const int splits = 1 << call.splits_log2, other = threadIdx.x / kWarpSize;
  if (threadIdx.x == 0)
    arrive_expecting(shared().outputs_landed,
                     request.tokens * (splits - 1) * call.block_rows * sizeof(float));
  if (other == 0 || other >= splits || 4 * lane_id() >= call.block_rows) return;
#pragma unroll 1
  for (int t = 0; t < request.tokens; ++t) {
    float* outputs = token_at(t).outputs + slab.first_row + 4 * lane_id();
    send_to_block(shared_address(outputs), blockIdx.y ^ other, at<float4>(outputs), shared().outputs_landed);
  }
}

// By a whole warp.
__device__ inline float norm_factor(const Call& call, const Token& token) {
  const float4 x = 4 * lane_id() < call.value_size ? at<float4>(token.outputs + 4 * lane_id()) : float4{};
  const float squares = sum_lanes(fmaf(x.w, x.w, fmaf(x.z, x.z, fmaf(x.y, x.y, x.x * x.x))));
  return rsqrtf(__fdividef(squares, call.value_size) + call.norm_eps);
}

template <DType kDType>
__device__ inline void store_outputs(const Call& call, const Request& request, const Slab& slab) {
  const bool has_row = static_cast<int>(threadIdx.x) < call.block_rows;
  const uint32_t row = slab.first_row + (has_row ? threadIdx.x : 0);
#pragma unroll 1
  for (int t = 0; t < request.tokens; ++t) {
    float output = NAN;
    if (request.is_good) {
      const Token& token = token_at(t);
      output = token.outputs[row] * (call.norm_weight.data ? norm_factor(call, token) : 1) *
               token.gate[threadIdx.x];
    }
    if (has_row)
      store_float(typed_row_at<kDType>(call.out, request.first_token + t, slab.head), row, kDType, output);
  }
}

// What a block with the same slab of another request loads first. Its slots may not be final yet, but a wrong
// prefetch is harmless.
template <DType kDType, DType kStateDType>
__device__ inline void prefetch(const Call& call, const Request& guess, const Slab& slab, int part) {
  if (!guess.is_good) return;
  constexpr int kRowLines = kMaxDeltaSize * bytes_of(kStateDType) / 128;
  const int byte = threadIdx.x % kRowLines * 128;
  const char* first =
      typed_row_at<kStateDType>(call.state, guess.past_slot, slab.head, slab.first_row) + byte;
#pragma unroll
  for (int line = 0; line < kRingBytes / 128; line += kThreads) {
    const uint32_t row = (line + threadIdx.x) / kRowLines;
    if (int(row) < call.block_rows && byte < call.key_size * bytes_of(kStateDType))
      prefetch_line(first + row * (call.state.stride[2] * bytes_of(kStateDType)));
  }
  if (part == kGates) return;
  const uint32_t channel = slab.first_channel(call, part) + lane_channel(Slab::channels(call, part));
  prefetch_line(typed_row_at<kDType>(call.conv_state, guess.conv_slot, channel,
                                     guess.skipped + lane_id() % (kTaps - 1)));
  prefetch_line(static_cast<const char*>(call.conv_weight.data) +
                channel * kTaps * bytes_of(call.conv_weight.dtype));
}

// Loads start as soon as their addresses are known: the weights, and then what depends on the slot.
template <DType kDType, class Inputs>
__device__ inline Request prepare(const Call& call, const PendingRequest& pending, Inputs& inputs,
                                  OwnState<kDType>& own) {
  inputs.fetch_weights();
  const Request request(call, pending);
  if (request.is_good) {
    inputs.fetch_inputs(request);
    own.start(request.past_slot);
    inputs.fill_tokens(request);
  }
  return request;
}

template <DType kDType, DType kStateDType>
__device__ inline void update_slab(const Call& call, const Slab& slab, int part, bool owns_key_head) {
  const bool is_split = call.splits_log2 > 0, is_in_cluster = gridDim.y > 1;
  const PendingRequest pending(call, call.blocks.row());
  const bool looks_ahead = call.ahead > 0 && pending.number + call.ahead < call.batch;
  PendingRequest ahead;
  if (looks_ahead) ahead = PendingRequest(call, pending.number + call.ahead);
  OwnState<kStateDType> own(call, slab);
  Channels<kDType> channels(call, slab, part);
  Gates<kDType> gates(call, slab);
  const Request request =
      part == kGates ? prepare(call, pending, gates, own) : prepare(call, pending, channels, own);
  if (!request.is_good) return store_outputs<kDType>(call, request, slab);
  if (looks_ahead) prefetch<kDType, kStateDType>(call, Request(call, ahead), slab, part);
  __syncthreads();
  // Once all have read the convolution's state, it may change. The meeting also shows that all have started.
  if (is_in_cluster) arrive_at_cluster();
  advance(call, request, slab, own);
  __syncthreads();
  if (is_in_cluster) wait_for_cluster();
  if (is_split) send_outputs(call, request, slab);
  if (part == kV || (part != kGates && owns_key_head)) channels.shift_history(request);
  if (is_split) shared().outputs_landed.wait(0);
  store_outputs<kDType>(call, request, slab);
}

template <DType kDType, DType kStateDType>
__global__ void __launch_bounds__(kThreads, kIsHopper ? kBlocksPerMultiprocessor : 1)
    gated_delta_kernel(const __grid_constant__ Call call) {
  warm_parameters(call);
  const int part = warp_id();
  const uint32_t key_head = call.blocks.slice(), split = blockIdx.y & ((1 << call.splits_log2) - 1);
  Slab slab = {key_head, key_head * call.group + (blockIdx.y >> call.splits_log2), split * call.block_rows};
  if (call.splits_log2 > 0 && threadIdx.x == 0)
    shared().outputs_landed.init_unfenced(1), fence_barrier_init();
  if (blockIdx.x < call.first_wave)
    prefetch<kDType, kStateDType>(call, Request(call, PendingRequest(call, call.blocks.row())), slab, part);
  wait_for_prior_kernels();
  let_next_kernel_start();
#pragma unroll 1
  for (int heads_left = call.block_heads;; ++slab.head) {
    update_slab<kDType, kStateDType>(call, slab, part, blockIdx.y == 0 && heads_left == 1);
    if (--heads_left == 0) return;
    __syncthreads();
  }
}

bool has_whole_quads(const GatedDeltaParams& params) {
  const int64_t* stride = params.conv_state.stride;
  const uintptr_t addresses =
      reinterpret_cast<uintptr_t>(params.conv_state.data) | reinterpret_cast<uintptr_t>(params.qkv.data);
  return stride[1] == 1 && (stride[0] | stride[2] | params.qkv.stride[0]) % kLaneChannels == 0 &&
         addresses % (kLaneChannels * bytes_of(params.qkv.dtype)) == 0;
}

}  // namespace

void gated_delta_decode(const GatedDeltaParams& params, const Gpu& gpu) {
  const DeviceFacts& device = gpu.device;
  Call call = {params, RowSlices(params.key_heads), params.heads / params.key_heads};
  const auto has_clusters = [&](int size) { return size <= kMaxClusterSize && device.clusters[size] > 0; };
  const int cluster_heads = has_clusters(call.group) ? call.group : 1;
  call.block_heads = call.group / cluster_heads;
  // Smaller blocks fill the GPU, down to a single step. Past one wave, memory is also faster if the ring
  // holds all of a block's rows. Each block repeats the work on q and k.
  const int64_t heads = int64_t{params.batch} * params.heads;
  const auto should_split = [&](int splits) {
    const int rows = params.value_size / (splits / 2);
    const int bytes = rows * params.key_size * bytes_of(params.state.dtype);
    const bool fills = heads * splits <= 2 * device.multiprocessors && rows > kStepRows;
    const bool streams =
        heads > kBlocksPerMultiprocessor * device.multiprocessors && bytes > 3 * kRingBytes / 2;
    return splits <= kMaxSplits && has_clusters(call.group * splits) &&
           params.value_size % (8 * splits) == 0 && (fills || streams);
  };
  while (should_split(2 << call.splits_log2)) ++call.splits_log2;
  call.block_rows = params.value_size >> call.splits_log2;

  LaunchShape shape = {call.blocks.grid(params.batch), kThreads,
                       int(sizeof(Shared) + params.request_tokens * sizeof(Token)),
                       cluster_heads << call.splits_log2};
  shape.grid.y = shape.cluster_size;
  const int resident = std::min(kBlocksPerMultiprocessor, device.max_shared_bytes / shape.shared_bytes);
  const int wave = resident * device.multiprocessors / shape.cluster_size;
  call.first_wave = device.dependent_launch && should_start_early(gpu.stream) ? wave : 0;
  // The first wave waits for its loads all the same, so this pays only over many.
  if (int64_t{shape.grid.x} >= 5 * wave) call.ahead = ceil_div(wave / 2, params.key_heads);
  call.has_whole_quads = has_whole_quads(params);
  with_float_type(params.qkv.dtype, [&](auto dtype) {
    constexpr DType kDType = decltype(dtype)::value;
    params.state.dtype == kDType ? launch<gated_delta_kernel<kDType, kDType>>(gpu, shape, call)
                                 : launch<gated_delta_kernel<kDType, DType::f32>>(gpu, shape, call);
  });
}

}  // namespace decodeops::lightning
