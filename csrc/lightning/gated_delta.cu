// gated_delta_decode. The state is read once and written once, and all else is small beside it.
//
// A row of the state meets only its own element of v, so a block takes some rows of one head: all of them,
// unless the batch is small. While they travel to shared memory, thread i convolves element i of q, k and v
// and works out its gates. Sixteen lanes then update a row, token after token, and the norm comes last.
//
// The heads of a key head all read its convolution state, which is shifted in place. So their blocks form a
// cluster, or else one block takes them in turn. Sums have the same order however the work is divided.
#include <algorithm>

#include "core/dispatch.h"
#include "device/activations.cuh"
#include "device/row_slices.cuh"
#include "device/warp.cuh"
#include "lightning/slots.cuh"

namespace decodeops::lightning {
namespace {

constexpr int kThreads = kMaxDeltaSize;
constexpr int kRowLanes = kMaxDeltaSize / 8;       // Each has an octet of the row
constexpr int kRowsAcross = kThreads / kRowLanes;  // The rows that a block's threads cover side by side
constexpr int kOwnRows = 4;                        // That a thread updates at once
constexpr int kStepRows = kOwnRows * kRowsAcross;
constexpr int kMaxSplits = 4;      // Of a head's rows
constexpr float kUnitEps = 1e-6f;  // Under the root that makes q and k unit vectors

// On a multiprocessor, as far as registers go.
constexpr int blocks_at_once(DType state) { return state == DType::f32 ? 4 : 5; }

struct Call : GatedDeltaParams {
  RowSlices blocks;  // Along x, a request's key heads. Along y, a cluster
  int group = 0;     // The heads of a key head
  int block_heads = 0, splits_log2 = 0, block_rows = 0;
  uint32_t first_wave = 0;  // The blocks along x that may start before the kernels ahead have ended
};

enum Part { kQ, kK, kV, kParts };

// What a block keeps of each token. Shared memory has a barrier, these, and then the state.
struct alignas(128) Token {
  float qkv[kParts][kThreads];  // Of v, the block's own rows. Columns past the last are 0
  float decay[kThreads], gate[kThreads];
  float outputs[kThreads];  // Of the whole head
  float beta;
};

constexpr int kTokensOffset = alignof(Token);

__host__ __device__ constexpr int state_offset(int request_tokens) {
  return kTokensOffset + request_tokens * sizeof(Token);
}

__device__ inline Token& token_at(int t) { return (&at<Token>(dynamic_shared() + kTokensOffset))[t]; }

// The outputs of the head's other rows arrive at it.
__device__ inline Barrier& outputs_landed() { return at<Barrier>(dynamic_shared()); }

// Indices are unsigned from here on, which halves the cost of an address.
struct Request {
  uint32_t first_token;
  int tokens;        // None if their range is bad
  uint32_t skipped;  // Of the convolution's state: the inputs that precede the first window
  uint32_t past_slot, conv_slot;
  int token_slot;  // In lane t, for the state after token t
  bool is_good;

  // Loads that differ between lanes stay out of the uniform registers, and so travel together.
  __device__ Request(const Call& call, int request) {
    const PendingIndex pending_bound = fetch_index(call.q_indptr, request + lane_id() % 2),
                       pending_kept = fetch_index(call.accepted, pinned(request));
    token_slot = slot_of(call, request * call.request_tokens + min(lane_id(), call.request_tokens - 1));
    if (token_slot == call.null_slot) token_slot = -1;
    const int bound = call.q_indptr.data ? pending_bound.get() : request + lane_id() % 2;
    const int first = from_lane(bound, 0), end = from_lane(bound, 1);
    first_token = first, tokens = first >= 0 && first <= end && end <= call.tokens ? end - first : 0;
    const int kept = call.accepted.data ? from_lane(pending_kept.get(), 0) : 1;
    const bool has_past = kept >= 1 && kept <= call.request_tokens;
    skipped = has_past ? kept - 1 : 0;
    past_slot = from_lane(token_slot, skipped), conv_slot = from_lane(token_slot, 0);
    is_good = has_past && static_cast<int>(past_slot | conv_slot) >= 0 && tokens <= call.request_tokens;
  }
};

// A block's rows, and a thread's place among them.
struct Slab {
  uint32_t key_head, head, first_row;

  // Threads without a column or a row of their own read the last one.
  __device__ static uint32_t column(const Call& call) {
    return min(static_cast<int>(threadIdx.x), call.key_size - 1);
  }
  __device__ uint32_t row(const Call& call) const {
    return first_row + min(static_cast<int>(threadIdx.x), call.block_rows - 1);
  }

  __device__ static bool is_live(const Call& call, int part) {
    return static_cast<int>(threadIdx.x) < (part == kV ? call.block_rows : call.key_size);
  }

  __device__ uint32_t channel(const Call& call, int part) const {
    return part * call.key_heads * call.key_size +
           (part == kV ? head * call.value_size + row(call) : key_head * call.key_size + column(call));
  }
};

// A thread's part of the state. Of every eighth row, it has one vector of 16-bit values, or two of fp32 that
// lie half a row apart. They wait in shared memory, where no other thread touches them.
template <DType kDType>
class OwnState {
 public:
  static constexpr int kVectors = kDType == DType::f32 ? 2 : 1, kWidth = 8 / kVectors;
  static constexpr int kRowBytes = kMaxDeltaSize * bytes_of(kDType);

  __device__ OwnState(const Call& call, const Slab& slab, uint32_t slot)
      : call_(call),
        row_(threadIdx.x / kRowLanes),
        held_(
            pinned(shared_address(dynamic_shared()) + state_offset(call.request_tokens) + threadIdx.x * 16)),
        home_(typed_row_at<kDType>(call.state, slot, slab.head, slab.first_row + row_) + lane() * 16) {}

  __device__ static uint32_t lane() { return threadIdx.x % kRowLanes; }
  __device__ int row() const { return row_; }
  __device__ bool has_row() const { return row_ < call_.block_rows; }

  __device__ void next_row() {
    row_ += kRowsAcross, held_ += kRowsAcross * kRowBytes;
    home_ += kRowsAcross * bytes_of(kDType) * call_.state.stride[2];
  }

  // What the state lacks of whole steps arrives as zeros.
  __device__ void request() const {
#pragma unroll
    for (int j = 0; j < kVectors; ++j) stream_async(held(j), home(j), has_vector(j));
  }

  // So many rows ahead.
  __device__ Octet load(int ahead) const {
    uint4 vectors[kVectors];
#pragma unroll
    for (int j = 0; j < kVectors; ++j) vectors[j] = load_shared(held(j) + ahead * kRowsAcross * kRowBytes);
    return load_octet(vectors, 0, kDType);
  }

  __device__ void store(const Octet& x, bool is_kept, bool is_needed_again) const {
    float4 vectors[kVectors];
    store_octet(vectors, 0, kDType, x);
#pragma unroll
    for (int j = 0; j < kVectors; ++j) {
      if (is_kept && has_vector(j)) store_evict_first(&at<float>(home(j)), vectors[j]);
      if (is_needed_again) store_shared(held(j), vectors[j]);
    }
  }

  // The same columns of a row of floats.
  __device__ static Octet columns_of(const float* row) {
    const float4 vectors[2] = {at<float4>(row + column(0)), at<float4>(row + column(4))};
    return load_octet(vectors, 0, DType::f32);
  }

 private:
  __device__ static int column(int i) { return (lane() + i / kWidth * kRowLanes) * kWidth + i % kWidth; }
  __device__ bool has_vector(int j) const { return has_row() && column(j * kWidth) < call_.key_size; }
  __device__ SharedAddress held(int j) const { return held_ + j * kThreads * 16; }
  __device__ char* home(int j) const { return home_ + j * kRowLanes * 16; }

  const Call& call_;
  int row_;
  SharedAddress held_;
  char* home_;
};

// An activation as it lies in memory. Converting it later lets the loads travel together.
template <DType kDType>
struct Element {
  std::conditional_t<kDType == DType::f32, float, uint16_t> bits = 0;

  __device__ float get() const { return load_float(&bits, 0, kDType); }

  template <int kOuter, class... Index>
  __device__ static Element* row(const Rows<kOuter>& rows, Index... index) {
    return &at<Element>(typed_row_at<kDType>(rows, index...));
  }
};

// A channel's weights on their way from memory.
class PendingTaps {
 public:
  __device__ void fetch(const Floats& weights, uint32_t channel) {
    if (weights.dtype == DType::f32) wide_ = static_cast<const float4*>(weights.data)[channel];
    if (weights.dtype != DType::f32) narrow_ = static_cast<const uint2*>(weights.data)[channel];
  }

  __device__ float4 get(const Floats& weights) const {
    if (weights.dtype == DType::f32) return wide_;
    const float2 low = unpack(narrow_.x, weights.dtype), high = unpack(narrow_.y, weights.dtype);
    return {low.x, low.y, high.x, high.y};
  }

 private:
  float4 wide_ = {};
  uint2 narrow_ = {};
};

__device__ inline float exponential(float x) { return fast_exp2(kLog2E * x); }
__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + exponential(-x)); }
__device__ inline float softplus(float x) { return fmaxf(x, 0) + log1pf(exponential(-fabsf(x))); }

// A thread's three channels, and its gates.
template <DType kDType>
class Inputs {
 public:
  // Starts the loads that the first token needs.
  __device__ Inputs(const Call& call, const Request& request, const Slab& slab)
      : call_(call), request_(request), slab_(slab) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const Value* past = history(part) + request.skipped * call.conv_state.stride[2];
#pragma unroll
      for (int j = 0; j < kTaps - 1; ++j) past_[part][j] = past[j * call.conv_state.stride[2]];
      taps_[part].fetch(call.conv_weight, slab.channel(call, part));
      biases_[part] = PendingFloat(call.conv_bias, slab.channel(call, part));
    }
    a_log_ = PendingFloat(call.a_log, slab.head);
    dt_bias_ = PendingFloat(
        call.dt_bias, call.has_column_decays ? slab.head * call.key_size + Slab::column(call) : slab.head);
    norm_weight_ = PendingFloat(call.norm_weight, slab.row(call));
    fetch_token(request.first_token);
  }

  __device__ void fill_tokens() {
    float4 taps[kParts], windows[kParts];
    float biases[kParts];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      taps[part] = taps_[part].get(call_.conv_weight), biases[part] = biases_[part].get(call_.conv_bias, 0);
      windows[part] = {0, past_[part][0].get(), past_[part][1].get(), past_[part][2].get()};
    }
    const float rate = exponential(a_log_.get(call_.a_log, 0)), dt_bias = dt_bias_.get(call_.dt_bias, 0),
                norm_weight = norm_weight_.get(call_.norm_weight, 1);
#pragma unroll 1
    for (int t = 0;; fetch_token(request_.first_token + t)) {
      Token& token = token_at(t);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const float4 w = taps[part], x = {windows[part].y, windows[part].z, windows[part].w, x_[part].get()};
        const float sum = fmaf(w.w, x.w, fmaf(w.z, x.z, fmaf(w.y, x.y, fmaf(w.x, x.x, biases[part]))));
        token.qkv[part][threadIdx.x] = Slab::is_live(call_, part) ? silu(sum) : 0;
        windows[part] = x;
      }
      token.decay[threadIdx.x] = exponential(-rate * softplus(a_.get() + dt_bias));
      const float gate = sigmoid(z_.get()) * (call_.has_sigmoid_gate ? 1 : z_.get());
      token.gate[threadIdx.x] = norm_weight * (call_.z.data ? gate : 1);
      if (threadIdx.x == 0) token.beta = sigmoid(b_.get());
      if (++t == request_.tokens) break;
    }
  }

  // The convolution's state becomes the first window without its oldest input, and then the later inputs.
  __device__ void shift_history(bool owns_key_head) const {
    const int64_t step = call_.conv_state.stride[2];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if (!Slab::is_live(call_, part) || (part != kV && !owns_key_head)) continue;
      Value* place = history(part);
#pragma unroll
      for (int j = 1; j < kTaps - 1; ++j, place += step) *place = past_[part][j];
#pragma unroll 1
      for (int t = 0; t < request_.tokens - 1; ++t, place += step)
        *place = input(request_.first_token + t, part);
      *place = x_[part];
    }
  }

 private:
  using Value = Element<kDType>;

  __device__ Value* history(int part) const {
    return Value::row(call_.conv_state, request_.conv_slot, slab_.channel(call_, part), 0);
  }

  __device__ Value input(uint32_t token, int part) const {
    return Value::row(call_.qkv, token)[slab_.channel(call_, part)];
  }

  __device__ void fetch_token(uint32_t token) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) x_[part] = input(token, part);
    a_ = Value::row(call_.a, token, slab_.head)[call_.has_column_decays ? Slab::column(call_) : 0];
    b_ = *Value::row(call_.b, token, slab_.head);
    if (call_.z.data) z_ = Value::row(call_.z, token, slab_.head)[slab_.row(call_)];
  }

  const Call& call_;
  const Request& request_;
  const Slab& slab_;
  Value past_[kParts][kTaps - 1], x_[kParts], a_, b_, z_;
  PendingTaps taps_[kParts];
  PendingFloat biases_[kParts], a_log_, dt_bias_, norm_weight_;
};

// Over a whole row.
__device__ inline float dot(const Octet& a, const Octet& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) sum = fmaf(a[i], b[i], sum);
  return sum_lanes<1, kRowLanes>(sum);
}

__device__ inline Octet with_length(Octet x, float length) {
  const float factor = length * rsqrtf(dot(x, x) + kUnitEps);
#pragma unroll
  for (float& value : x.value) value *= factor;
  return x;
}

// The next token starts from the rounded state, as it would in a call of its own.
template <DType kDType>
__device__ inline void advance(const Call& call, const Request& request, const Slab& slab, int t) {
  using Own = OwnState<kDType>;
  Token& token = token_at(t);
  const Octet q = with_length(Own::columns_of(token.qkv[kQ]), rsqrtf(call.key_size)),
              k = with_length(Own::columns_of(token.qkv[kK]), 1), decay = Own::columns_of(token.decay);
  const float beta = token.beta;
  const int slot = from_lane(request.token_slot, t);
  Own own(call, slab, max(slot, 0));
  wait_for_copies<0>();
#pragma unroll 1
  for (int done = 0; done < call.block_rows; done += kStepRows) {
    Octet states[kOwnRows];
    float deltas[kOwnRows], outputs[kOwnRows];
    const int row = own.row();
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      states[r] = own.load(r);
#pragma unroll
      for (int i = 0; i < 8; ++i) states[r][i] = __fmul_rn(states[r][i], decay[i]);
      deltas[r] = beta * (token.qkv[kV][row + r * kRowsAcross] - dot(states[r], k));
    }
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r, own.next_row()) {
#pragma unroll
      for (int i = 0; i < 8; ++i) states[r][i] = fmaf(deltas[r], k[i], states[r][i]);
      own.store(states[r], slot >= 0, t + 1 < request.tokens);
    }
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) outputs[r] = dot(states[r], q);
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      const int own_row = row + r * kRowsAcross;
      if (Own::lane() == 0 && own_row < call.block_rows) token.outputs[slab.first_row + own_row] = outputs[r];
    }
  }
}

// The norm needs the whole head, so the blocks that split it send each other their outputs.
__device__ inline void send_outputs(const Call& call, const Request& request, const Slab& slab) {
  const int splits = 1 << call.splits_log2, other = threadIdx.x / kWarpSize;
  if (threadIdx.x == 0)
    arrive_expecting(outputs_landed(), request.tokens * (splits - 1) * call.block_rows * sizeof(float));
  if (other == 0 || other >= splits || 4 * lane_id() >= call.block_rows) return;
#pragma unroll 1
  for (int t = 0; t < request.tokens; ++t) {
    float* outputs = token_at(t).outputs + slab.first_row + 4 * lane_id();
    send_to_block(shared_address(outputs), blockIdx.y ^ other, at<float4>(outputs), outputs_landed());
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
  const uint32_t row = slab.row(call);
#pragma unroll 1
  for (int t = 0; t < request.tokens; ++t) {
    float output = NAN;
    if (request.is_good) {
      const Token& token = token_at(t);
      output = token.outputs[row] * (call.norm_weight.data ? norm_factor(call, token) : 1) *
               token.gate[threadIdx.x];
    }
    if (Slab::is_live(call, kV))
      store_float(typed_row_at<kDType>(call.out, request.first_token + t, slab.head), row, kDType, output);
  }
}

// The slots may not be final yet, but a wrong prefetch is harmless.
template <DType kDType, DType kStateDType>
__device__ inline void prefetch(const Call& call, const Slab& slab) {
  const Request guess(call, call.blocks.row());
  if (!guess.is_good) return;
  const char* row = typed_row_at<kStateDType>(call.state, guess.past_slot, slab.head, slab.row(call));
#pragma unroll
  for (int byte = 0; byte < OwnState<kStateDType>::kRowBytes; byte += 128) {
    if (Slab::is_live(call, kV) && byte < call.key_size * bytes_of(kStateDType)) prefetch_line(row + byte);
  }
  const uint32_t input = guess.skipped + threadIdx.x % (kTaps - 1);
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    const uint32_t channel = slab.channel(call, part);
    prefetch_line(typed_row_at<kDType>(call.conv_state, guess.conv_slot, channel, input));
    prefetch_line(static_cast<const char*>(call.conv_weight.data) +
                  channel * kTaps * bytes_of(call.conv_weight.dtype));
  }
}

template <DType kDType, DType kStateDType>
__device__ inline void update_slab(const Call& call, const Request& request, const Slab& slab,
                                   bool owns_key_head) {
  const bool is_split = call.splits_log2 > 0, is_in_cluster = gridDim.y > 1;
  OwnState<kStateDType> own(call, slab, request.past_slot);
#pragma unroll 1
  for (int done = 0; done < call.block_rows; done += kStepRows) {
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r, own.next_row()) own.request();
  }
  commit_copies();
  Inputs<kDType> inputs(call, request, slab);
  inputs.fill_tokens();
  __syncthreads();
  // Once all have read the convolution's state, it may change. The meeting also shows that all have started.
  if (is_in_cluster) meet_cluster();
  inputs.shift_history(owns_key_head);
#pragma unroll 1
  for (int t = 0; t < request.tokens; ++t) advance<kStateDType>(call, request, slab, t);
  __syncthreads();
  if (is_split) send_outputs(call, request, slab), outputs_landed().wait(0);
}

template <DType kDType, DType kStateDType>
__global__ void __launch_bounds__(kThreads, kIsHopper ? blocks_at_once(kStateDType) : 1)
    gated_delta_kernel(const __grid_constant__ Call call) {
  warm_parameters(call);
  const uint32_t key_head = call.blocks.slice(), split = blockIdx.y & ((1 << call.splits_log2) - 1);
  Slab slab = {key_head, key_head * call.group + (blockIdx.y >> call.splits_log2), split * call.block_rows};
  if (call.splits_log2 > 0 && threadIdx.x == 0) outputs_landed().init_unfenced(1), fence_barrier_init();
  if (blockIdx.x < call.first_wave) prefetch<kDType, kStateDType>(call, slab);
  wait_for_prior_kernels();
  let_next_kernel_start();

  const Request request(call, call.blocks.row());
  if (request.tokens == 0) return;
#pragma unroll 1
  for (int heads_left = call.block_heads;; ++slab.head) {
    if (request.is_good)
      update_slab<kDType, kStateDType>(call, request, slab, blockIdx.y == 0 && heads_left == 1);
    store_outputs<kDType>(call, request, slab);
    if (--heads_left == 0) return;
    __syncthreads();
  }
}

}  // namespace

void gated_delta_decode(const GatedDeltaParams& params, const Gpu& gpu) {
  const DeviceFacts& device = gpu.device;
  Call call = {params, RowSlices(params.key_heads), params.heads / params.key_heads};
  const auto has_clusters = [&](int size) { return size <= kMaxClusterSize && device.clusters[size] > 0; };
  const int cluster_heads = has_clusters(call.group) ? call.group : 1;
  call.block_heads = call.group / cluster_heads;
  // Smaller blocks fill the GPU, and shorten its last wave. Each repeats the work on q and k.
  const auto should_split = [&](int splits) {
    return splits <= kMaxSplits && has_clusters(call.group * splits) &&
           params.value_size % (8 * splits) == 0 &&
           int64_t{params.batch} * params.heads * splits * splits <= 16 * device.multiprocessors;
  };
  while (should_split(2 << call.splits_log2)) ++call.splits_log2;
  call.block_rows = params.value_size >> call.splits_log2;

  const int state_bytes = round_up(call.block_rows, kStepRows) * kMaxDeltaSize * bytes_of(params.state.dtype);
  LaunchShape shape = {call.blocks.grid(params.batch), kThreads,
                       state_offset(params.request_tokens) + state_bytes, cluster_heads << call.splits_log2};
  shape.grid.y = shape.cluster_size;
  if (shape.shared_bytes > device.max_shared_bytes) {
    fail("decodeops: this GPU has too little shared memory for gated_delta_decode with ",
         params.request_tokens, " tokens a request; the limit is ",
         (device.max_shared_bytes - state_bytes - kTokensOffset) / sizeof(Token));
  }
  const int resident =
      std::min(blocks_at_once(params.state.dtype), device.max_shared_bytes / shape.shared_bytes);
  call.first_wave = device.dependent_launch ? resident * device.multiprocessors / shape.cluster_size : 0;
  with_float_type(params.qkv.dtype, [&](auto dtype) {
    constexpr DType kDType = decltype(dtype)::value;
    params.state.dtype == kDType ? launch<gated_delta_kernel<kDType, kDType>>(gpu, shape, call)
                                 : launch<gated_delta_kernel<kDType, DType::f32>>(gpu, shape, call);
  });
}

}  // namespace decodeops::lightning
