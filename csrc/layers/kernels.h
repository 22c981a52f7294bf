// Parameters and launchers of decoder_layers. Launchers are never called without tokens or layers.
#pragma once

#include <vector>

#include "attention/kernels.h"
#include "gemv/kernels.h"
#include "moe/kernels.h"
#include "rope/kernels.h"

namespace decodeops::layers {

// A layer's products, in the order in which they run. Only a layer with experts has a router.
enum ProductName { kQkv, kOut, kRouter, kGateUp, kDown, kProducts };

// Layers differ only in where their tensors lie. Shapes, strides and dtypes are those of the first.
struct Matrix {
  const void *weight, *scales, *zeros, *alpha, *bias;
};

struct Layer {
  Matrix matrices[kProducts];
  const void* norms[2];         // Before attention, and before the MLP: [hidden]
  const void* head_norms[2];    // Of q and k: [head_size]; optional
  const void* cache_scales[2];  // Of K and V, here and below
  void* caches[2];
};

// The problem has its sizes, its weights, alpha, bias and gate. It lacks x, the output and the routing.
struct Projection {
  gemv::Problem problem;
  gemv::Weights weights;
};

struct Params {
  std::vector<Layer> layers;
  Projection projections[kProducts];
  attention::DecodeParams attention;  // Without q and the results
  rope::Rotation rotation;
  Indices slots;
  moe::RouteParams routing;  // Without its tensors. A dense MLP has no experts

  Rows<1> x;  // [tokens, hidden], updated in place. It has the norms' 16-bit dtype, and 16-byte aligned rows
  float norm_eps = 0;

  int tokens() const { return attention.tokens; }
  int hidden() const { return projections[kQkv].problem.k; }
};

// Runs layers from `first` on. Returns the one that comes next, which is `first` if the kernel cannot take
// them.
int run_persistent(const Params& params, int first, const Gpu& gpu);

// Runs all the rest by the other families' kernels, which take any call. Each may ask the Gpu for scratch
// anew. The rows of x must follow each other.
void run_separately(const Params& params, int first, void* activations, const Gpu& gpu);
int64_t activation_bytes(const Params& params);

}  // namespace decodeops::layers
