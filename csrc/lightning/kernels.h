// Parameters and launchers of linear attention. Launchers are never called with an empty output.
#pragma once

#include "core/gpu.h"
#include "core/views.h"

namespace decodeops::lightning {

struct DecodeParams {
  Rows<2> q, k;                        // [batch, heads, key_size]; rows 16-byte aligned
  Rows<2> v;                           // [batch, heads, value_size]; likewise
  Rows<2> out;                         // As v, with any alignment
  Strided<const float, 3> past_state;  // [slot_count, heads, key_size] of 16-byte aligned rows
  Strided<float, 3> state;             // Likewise, and may be the same memory
  Floats slopes;                       // [heads]
  Indices slots;                       // [batch]; without it, request b has slot b
  int batch = 0;
  int heads = 0;
  int key_size = 0;  // This and value_size are multiples of 8, up to 512
  int value_size = 0;
  int slot_count = 0;
};

void lightning_attention_decode(const DecodeParams& params, const Gpu& gpu);

constexpr int kTaps = 4;  // Of the convolution
constexpr int kMaxRequestTokens = 16, kMaxDeltaSize = 128;

// A channel is a column of qkv: key_heads * key_size of q, as many of k, and heads * value_size of v.
// The tensors with tokens, and conv_state, share a dtype. The state has that one, or fp32.
struct GatedDeltaParams {
  Rows<2> out, z;      // [tokens, heads, value_size]; z is optional
  Rows<3> state;       // [slots, heads, value_size, key_size]; rows 16-byte aligned
  Rows<3> conv_state;  // [slots, channels, at least kTaps - 2 + request_tokens, 1]
  Rows<1> qkv;         // [tokens, channels]
  Rows<2> a, b;        // [tokens, heads, 1], or a with key_size columns
  Floats conv_weight;  // [channels * kTaps]; dense and 16-byte aligned
  Floats conv_bias;    // [channels]; optional
  Floats a_log;        // [heads]
  Floats dt_bias;      // Dense, and shaped as a token of a
  Floats norm_weight;  // [value_size]; optional
  bool has_column_decays = false;
  float norm_eps = 0;
  bool has_sigmoid_gate = false;  // Or else SiLU
  Indices slots;                  // Dense [batch, request_tokens]; without it, request b has slot b
  int slot_count = 0;
  int null_slot = -1;  // Stands for none, as every slot outside the pool does
  Indices q_indptr;    // [batch + 1]; without it, request b has token b
  Indices accepted;    // [batch]; without it, 1
  int batch = 0, tokens = 0;
  int request_tokens = 1;  // The most that one can have
  int key_heads = 0, heads = 0;
  int key_size = 0, value_size = 0;  // Multiples of 8
};

void gated_delta_decode(const GatedDeltaParams& params, const Gpu& gpu);

}  // namespace decodeops::lightning
