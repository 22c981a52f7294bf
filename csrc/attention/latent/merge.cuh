// The launcher of latent attention's second kernel.
#pragma once

#include "attention/request.cuh"

namespace decodeops::attention::latent {

// Merges the requests that blocks have shared, if there can be any.
void merge(const DecodeCall& call, const Gpu& gpu);

}  // namespace decodeops::attention::latent
