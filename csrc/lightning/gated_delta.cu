// gated_delta_decode. The state is read once and written once, and all else is small beside it.
//
// A row of the state meets only its own element of v, so a block takes some rows of one head: all of them,
// unless the batch is small. While the first rows travel to shared memory, one warp each works out q, k, v
// and the gates. Eight lanes then take a row through all the request's tokens, and the norm comes last.
//
// The heads of a key head all read its convolution state, which is shifted in place. So their blocks form a
// cluster, or else one block takes them in turn. Sums have the same order however the work is divided.
#include <algorithm>

#include "core/dispatch.h"
#include "core/early_start.h"
#include "device/activations.cuh"
#include "device/row_slices.cuh"
#include "device/warp.cuh"
#include "lightning/slots.cuh"

namespace decodeops::lightning {
namespace {

enum Part { kQ, kK, kV, kGates, kWarps };  // What each warp prepares

constexpr int kThreads = kWarps * kWarpSize;
constexpr int kLaneChannels = kMaxDeltaSize / kWarpSize;  // Neighbours
constexpr int kRowOctets = 2;                             // Of a lane
constexpr int kRowLanes = kMaxDeltaSize / 8 / kRowOctets;
constexpr int kRowsAcross = kThreads / kRowLanes;  // The rows that a block's threads cover side by side
constexpr int kOwnRows = 2;                        // That a thread updates at once
constexpr int kStepRows = kOwnRows * kRowsAcross;
constexpr int kRingBytes = 32 << 10;
constexpr int kBlocksPerMultiprocessor = 4;  // As far as registers go
constexpr int kMaxSplits = 4;                // Of a head's rows
constexpr float kUnitEps = 1e-6f;            // Under the root that makes q and k unit vectors

struct Call : GatedDeltaParams {
  RowSlices blocks;  // Along x, a request's key heads. Along y, a cluster
  int group = 0;     // The heads of a key head
  int block_heads = 0, splits_log2 = 0, block_rows = 0;
  bool has_whole_quads = false;  // Both qkv and the convolution's state
  int ahead = 0;                 // A block prefetches for the request so many after its own
  uint32_t first_wave = 0;       // The blocks along x that may start before the kernels ahead have ended
};

// What a block keeps of each token.
struct alignas(16) Token {
  float qkv[kGates][kMaxDeltaSize];  // Of v, the block's own rows. Columns past the last are 0
  float decay[kMaxDeltaSize], gate[kMaxDeltaSize];
  float outputs[kMaxDeltaSize];  // Of the whole head
  float beta;
};

// The request's tokens follow it.
struct alignas(16) Shared {
  char ring[kRingBytes];
  Barrier outputs_landed;  // Those of the head's other rows
};

__device__ inline Shared& shared() { return at<Shared>(dynamic_shared()); }
__device__ inline Token& token_at(int t) { return (&at<Token>(&shared() + 1))[t]; }

// Loads that differ between lanes stay out of the uniform registers, and so travel together.
struct PendingRequest {
  int number;
  PendingIndex bound, kept, slot;

  PendingRequest() = default;

  __device__ PendingRequest(const Call& call, int request)
      : number(request),
        bound(fetch_index(call.q_indptr, uint32_t(request + lane_id() % 2))),
        kept(fetch_index(call.accepted, pinned(request))),
        slot(fetch_index(
            call.slots, uint32_t(request * call.request_tokens + min(lane_id(), call.request_tokens - 1)))) {}
};

// Indices are unsigned from here on, which halves the cost of an address.
struct Request {
  uint32_t first_token;
  int tokens = 1;        // None if their range is bad
  uint32_t skipped = 0;  // Of the convolution's state: the inputs that precede the first window
  uint32_t past_slot, conv_slot;
  int token_slot;  // In lane t, for the state after token t
  bool is_good = true;

  __device__ Request(const Call& call, const PendingRequest& pending) : first_token(pending.number) {
    token_slot = checked_slot(call, call.slots.data ? pending.slot.get() : pending.number);
    if (token_slot == call.null_slot) token_slot = -1;
    if (call.q_indptr.data) {
      const int first = from_lane(pending.bound.get(), 0), end = from_lane(pending.bound.get(), 1);
      first_token = first, tokens = first >= 0 && first <= end && end <= call.tokens ? end - first : 0;
    }
    if (call.accepted.data) {
      skipped = from_lane(pending.kept.get(), 0) - 1u;
      if (skipped >= static_cast<uint32_t>(call.request_tokens)) skipped = 0, is_good = false;
    }
    past_slot = from_lane(token_slot, skipped), conv_slot = from_lane(token_slot, 0);
    is_good &= static_cast<int>(past_slot | conv_slot) >= 0 && tokens > 0 && tokens <= call.request_tokens;
  }
};

// A block's rows.
struct Slab {
  uint32_t key_head, head, first_row;

  __device__ uint32_t first_channel(const Call& call, int part) const {
    return part * call.key_heads * call.key_size +
           (part == kV ? head * call.value_size + first_row : key_head * call.key_size);
  }

  __device__ static int channels(const Call& call, int part) {
    return part == kV ? call.block_rows : call.key_size;
  }
};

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

// An activation as it lies in memory. Converting it later lets the loads travel together.
template <DType kDType>
struct Element {
  std::conditional_t<kDType == DType::f32, uint32_t, uint16_t> bits = 0;

  __device__ float get() const {
    return kDType == DType::f32 ? bits_as<float>(uint32_t{bits}) : unpack(bits, kDType).x;
  }

  template <int kOuter, class... Index>
  __device__ static Element* row(const Rows<kOuter>& rows, Index... index) {
    return &at<Element>(typed_row_at<kDType>(rows, index...));
  }
};

// A lane's channels of one input. They are whole if one vector holds them in memory too.
template <DType kDType>
class Quad {
 public:
  using Value = Element<kDType>;

  __device__ float operator[](int i) const {
    if constexpr (kDType == DType::f32) return bits_as<float>(vector_.words[i]);
    const float2 pair = unpack(vector_.words[i / kPerWord], kDType);
    return i % 2 ? pair.y : pair.x;
  }

  __device__ void load(const Value* from, int64_t stride, bool is_whole) {
    if (is_whole) return void(vector_ = at<Vector>(from));
    vector_ = {};
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i)
      vector_.words[i / kPerWord] |= uint32_t{from[i * stride].bits} << shift(i);
  }

  __device__ void store(Value* to, int64_t stride, bool is_whole) const {
    if (is_whole) return void(at<Vector>(to) = vector_);
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) to[i * stride].bits = vector_.words[i / kPerWord] >> shift(i);
  }

 private:
  static constexpr int kPerWord = 4 / sizeof(Value);
  __device__ static int shift(int i) { return i % kPerWord * 16; }

  struct alignas(kLaneChannels * sizeof(Value)) Vector {
    uint32_t words[kLaneChannels / kPerWord];
  } vector_ = {};
};

// The weights of a lane's channels, on their way from memory.
class PendingTaps {
 public:
  __device__ void fetch(const Floats& weights, uint32_t channel) {
    const uint4* from =
        static_cast<const uint4*>(weights.data) + (weights.dtype == DType::f32 ? channel : channel / 2);
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) {
      if (i < kLaneChannels / 2 || weights.dtype == DType::f32) vectors_[i] = from[i];
    }
  }

  // Each has the taps of two channels.
  __device__ void get(Octet (&taps)[kLaneChannels / 2], const Floats& weights) const {
    const auto widen = [&](DType dtype) {
#pragma unroll
      for (int i = 0; i < kLaneChannels / 2; ++i) taps[i] = load_octet(vectors_, i, dtype);
    };
    weights.dtype == DType::f32   ? widen(DType::f32)
    : weights.dtype == DType::f16 ? widen(DType::f16)
                                  : widen(DType::bf16);
  }

 private:
  uint4 vectors_[kLaneChannels] = {};
};

// Likewise, a parameter for each of them.
class PendingFloats {
 public:
  __device__ void fetch(const Floats& source, uint32_t first) {
    if (!source.data) return;
    const auto load = [&](auto* from, auto& to) {
      from += first * source.stride;
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i, from += source.stride) to[i] = *from;
    };
    source.dtype == DType::f32 ? load(static_cast<const float*>(source.data), wide_)
                               : load(static_cast<const uint16_t*>(source.data), narrow_);
  }

  // Leaves the values as they are if there is no such parameter.
  __device__ void get(float (&values)[kLaneChannels], const Floats& source) const {
    if (!source.data) return;
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i)
      values[i] = source.dtype == DType::f32 ? wide_[i] : unpack(narrow_[i], source.dtype).x;
  }

 private:
  float wide_[kLaneChannels] = {};
  uint32_t narrow_[kLaneChannels] = {};
};

// A lane's first of so many channels. Lanes past the last take the last ones again.
__device__ inline uint32_t lane_channel(int count) {
  return min(kLaneChannels * lane_id(), count - kLaneChannels);
}

__device__ inline float exponential(float x) { return fast_exp2(kLog2E * x); }
__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + exponential(-x)); }
__device__ inline float softplus(float x) { return fmaxf(x, 0) + log1pf(exponential(-fabsf(x))); }

// A lane's channels of q, k or v.
template <DType kDType>
class Channels {
 public:
  __device__ Channels(const Call& call, const Slab& slab, int part)
      : call_(call),
        part_(part),
        first_(slab.first_channel(call, part) + lane_channel(Slab::channels(call, part))),
        is_live_(kLaneChannels * lane_id() < Slab::channels(call, part)) {}

  __device__ void fetch_weights() {
    taps_.fetch(call_.conv_weight, first_), biases_.fetch(call_.conv_bias, first_);
  }

  __device__ void fetch_inputs(const Request& request) {
    const int64_t* stride = call_.conv_state.stride;
    const Value *past = history(request) + request.skipped * stride[2], *x = input(request.first_token);
    const auto fetch = [&](bool is_whole) {
#pragma unroll
      for (int j = 0; j < kTaps - 1; ++j) first_window_[j].load(past + j * stride[2], stride[1], is_whole);
      first_window_[kTaps - 1].load(x, 1, is_whole);
    };
    call_.has_whole_quads ? fetch(true) : fetch(false);
  }

  __device__ void fill_tokens(const Request& request) const {
    Octet taps[kLaneChannels / 2];
    float biases[kLaneChannels] = {};
    taps_.get(taps, call_.conv_weight), biases_.get(biases, call_.conv_bias);
    const float length = part_ == kQ ? rsqrtf(call_.key_size) : 1;
    Quad<kDType> window[kTaps];
    memcpy(window, first_window_, sizeof(window));
#pragma unroll 1
    for (int t = 0;;) {
      float values[kLaneChannels], squares = 0;
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) {
        float sum = biases[i];
#pragma unroll
        for (int j = 0; j < kTaps; ++j) sum = fmaf(taps[i / 2][i % 2 * kTaps + j], window[j][i], sum);
        values[i] = is_live_ ? silu(sum) : 0;
        squares = fmaf(values[i], values[i], squares);
      }
      const float factor = part_ == kV ? 1 : length * rsqrtf(sum_lanes(squares) + kUnitEps);
      at<float4>(token_at(t).qkv[part_] + kLaneChannels * lane_id()) = {
          values[0] * factor, values[1] * factor, values[2] * factor, values[3] * factor};
      if (++t == request.tokens) break;
#pragma unroll
      for (int j = 1; j < kTaps; ++j) window[j - 1] = window[j];
      window[kTaps - 1].load(input(request.first_token + t), 1, false);
    }
  }

  // The convolution's state becomes the first window without its oldest input, and then the later inputs.
  __device__ void shift_history(const Request& request) const {
    if (!is_live_) return;
    const int64_t* stride = call_.conv_state.stride;
    Value* place = history(request);
#pragma unroll
    for (int j = 1; j < kTaps; ++j, place += stride[2])
      first_window_[j].store(place, stride[1], call_.has_whole_quads);
#pragma unroll 1
    for (int t = 1; t < request.tokens; ++t, place += stride[2]) {
      Quad<kDType> x;
      x.load(input(request.first_token + t), 1, false);
      x.store(place, stride[1], call_.has_whole_quads);
    }
  }

 private:
  using Value = Element<kDType>;

  __device__ Value* history(const Request& request) const {
    return Value::row(call_.conv_state, request.conv_slot, first_, 0);
  }
  __device__ const Value* input(uint32_t token) const { return Value::row(call_.qkv, token) + first_; }

  const Call& call_;
  const int part_;
  const uint32_t first_;
  const bool is_live_;
  PendingTaps taps_;
  PendingFloats biases_;
  Quad<kDType> first_window_[kTaps];
};

// A lane's share of the decays, beta, and what multiplies the normed outputs.
template <DType kDType>
class Gates {
 public:
  __device__ Gates(const Call& call, const Slab& slab)
      : call_(call),
        head_(slab.head),
        row_(slab.first_row + lane_channel(call.block_rows)),
        column_(lane_channel(call.key_size)) {}

  __device__ void fetch_weights() {
    a_log_ = PendingFloat(call_.a_log, head_);
    Floats dt_bias = call_.dt_bias;  // A head's one decay is read for each column
    if (!call_.has_column_decays)
      dt_bias = {static_cast<const char*>(dt_bias.data) + head_ * bytes_of(dt_bias.dtype), 0, dt_bias.dtype};
    dt_biases_.fetch(dt_bias, head_ * call_.key_size + column_);
    norm_weights_.fetch(call_.norm_weight, row_);
  }

  __device__ void fetch_inputs(const Request& request) { fetch_token(request.first_token); }

  __device__ void fill_tokens(const Request& request) {
    const float rate = exponential(a_log_.get(call_.a_log, 0));
    float dt_biases[kLaneChannels] = {}, norm_weights[kLaneChannels] = {1, 1, 1, 1};
    dt_biases_.get(dt_biases, call_.dt_bias), norm_weights_.get(norm_weights, call_.norm_weight);
#pragma unroll 1
    for (int t = 0;; fetch_token(request.first_token + t)) {
      Token& token = token_at(t);
      float decays[kLaneChannels], gates[kLaneChannels];
      const auto decay = [&](int i) { return exponential(-rate * softplus(a_[i].get() + dt_biases[i])); };
      decays[0] = decays[1] = decays[2] = decays[3] = decay(0);
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) {
        const float gate = sigmoid(z_[i].get()) * (call_.has_sigmoid_gate ? 1 : z_[i].get());
        gates[i] = norm_weights[i] * (call_.z.data ? gate : 1);
      }
      if (lane_id() == 0) token.beta = sigmoid(b_.get());
      if (call_.has_column_decays) {
#pragma unroll
        for (int i = 1; i < kLaneChannels; ++i) decays[i] = decay(i);
      }
      at<float4>(token.decay + kLaneChannels * lane_id()) = {decays[0], decays[1], decays[2], decays[3]};
      at<float4>(token.gate + kLaneChannels * lane_id()) = {gates[0], gates[1], gates[2], gates[3]};
      if (++t == request.tokens) break;
    }
  }

 private:
  using Value = Element<kDType>;

  __device__ void fetch_token(uint32_t token) {
    const Value *a = Value::row(call_.a, token, head_) + (call_.has_column_decays ? column_ : 0),
                *z = Value::row(call_.z, token, head_) + row_;
    b_ = *Value::row(call_.b, token, head_);
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) {
      if (i == 0 || call_.has_column_decays) a_[i] = a[i];
      if (call_.z.data) z_[i] = z[i];
    }
  }

  const Call& call_;
  const uint32_t head_, row_, column_;
  PendingFloat a_log_;
  PendingFloats dt_biases_, norm_weights_;
  Value a_[kLaneChannels], b_, z_[kLaneChannels];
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

}  // namespace

void gated_delta_decode(const GatedDeltaParams& params, const Gpu& gpu) {
  const DeviceFacts& device = gpu.device;
  Call call = {params, RowSlices(params.key_heads), params.heads / params.key_heads};
  const auto has_clusters = [&](int size) { return size <= kMaxClusterSize && device.clusters[size] > 0; };
  const int cluster_heads = has_clusters(call.group) ? call.group : 1;
  call.block_heads = call.group / cluster_heads;
  // Smaller blocks fill the GPU, down to a single step. Each repeats the work on q and k.
  const auto should_split = [&](int splits) {
    return splits <= kMaxSplits && has_clusters(call.group * splits) &&
           params.value_size % (8 * splits) == 0 && params.value_size / (splits / 2) > kStepRows &&
           int64_t{params.batch} * params.heads * splits <= 2 * device.multiprocessors;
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
  const int64_t* stride = params.conv_state.stride;
  call.has_whole_quads =
      stride[1] == 1 && (stride[0] | stride[2] | params.qkv.stride[0]) % kLaneChannels == 0 &&
      (reinterpret_cast<uintptr_t>(params.conv_state.data) | reinterpret_cast<uintptr_t>(params.qkv.data)) %
              (kLaneChannels * bytes_of(params.qkv.dtype)) ==
          0;
  with_float_type(params.qkv.dtype, [&](auto dtype) {
    constexpr DType kDType = decltype(dtype)::value;
    params.state.dtype == kDType ? launch<gated_delta_kernel<kDType, kDType>>(gpu, shape, call)
                                 : launch<gated_delta_kernel<kDType, DType::f32>>(gpu, shape, call);
  });
}

}  // namespace decodeops::lightning
