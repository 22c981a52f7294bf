// The inputs of gated_delta_decode: a request's slots, and each token's q, k, v and gates, which one warp
// each leaves in shared memory.
#pragma once

#include "device/activations.cuh"
#include "device/row_slices.cuh"
#include "device/warp.cuh"
#include "lightning/slots.cuh"

namespace decodeops::lightning {

enum Part { kQ, kK, kV, kGates, kWarps };  // What each warp prepares

constexpr int kLaneChannels = kMaxDeltaSize / kWarpSize;  // Neighbours
constexpr int kRingBytes = 32 << 10;                      // Through which the state passes
constexpr float kUnitEps = 1e-6f;                         // Under the root that makes q and k unit vectors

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

}  // namespace decodeops::lightning
