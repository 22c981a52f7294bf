#include "attention/many_rows/paged.cuh"

void decodeops::attention::launch_sparse_latent(DecodeCall& call, const Gpu& gpu) {
  launch_transposed<bfloat16, 512, 64, false, true, true>(call, wanted_rows(call, gpu.device), gpu);
}
