// silu_and_mul and gelu_and_mul: an activation of each row's first half, times its second half.
#include "activation/kernels.h"
#include "core/dispatch.h"
#include "device/activations.cuh"
#include "device/memory.cuh"
#include "device/row_slices.cuh"
#include "device/warp.cuh"

namespace decodeops::activation {
namespace {

constexpr int kMaxThreads = 256;

// All that gate_kernel reads lies in the first cache line of a kernel's parameters. Strides count bytes.
struct Call {
  Strided<char, 1> x, out;
  int columns;
  RowSlices slices;
  DType dtype;
};

template <Function kFunction>
__device__ inline float activate(float x) {
  return kFunction == Function::silu ? silu(x) : kFunction == Function::gelu ? gelu(x) : gelu_tanh(x);
}

// A thread to an octet of the result.
template <Function kFunction, DType kDType>
__global__ void __launch_bounds__(kMaxThreads) gate_kernel(const __grid_constant__ Call call) {
  const int octet = call.slices.slice() * blockDim.x + threadIdx.x, octets = call.columns / 8;
  const char* x_row = &element_at(call.x, call.slices.row());
  char* out_row = &element_at(call.out, call.slices.row());
  wait_for_prior_kernels();
  let_next_kernel_start();
  if (octet >= octets) return;

  const Octet gates = load_octet(x_row, octet, kDType);
  Octet values = load_octet(x_row, octets + octet, kDType);
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] *= activate<kFunction>(gates[i]);
  store_octet(out_row, octet, kDType, values);
}

// For halves that are no whole number of octets: a thread to an element.
template <Function kFunction>
__global__ void __launch_bounds__(kMaxThreads) gate_any_length_kernel(const __grid_constant__ Call call) {
  const int column = call.slices.slice() * blockDim.x + threadIdx.x;
  const char* x_row = &element_at(call.x, call.slices.row());
  wait_for_prior_kernels();
  let_next_kernel_start();
  if (column >= call.columns) return;

  const float gate = load_float(x_row, column, call.dtype);
  const float value = load_float(x_row, call.columns + column, call.dtype);
  store_float(&element_at(call.out, call.slices.row()), column, call.dtype,
              value * activate<kFunction>(gate));
}

template <Function kFunction>
void launch_gate(const GateParams& params, const Gpu& gpu) {
  const bool by_octets = params.columns % 8 == 0;
  const int row_threads = by_octets ? params.columns / 8 : params.columns;
  const int slices = ceil_div(row_threads, kMaxThreads);
  const Call call = {in_bytes(params.x), in_bytes(params.out), params.columns, RowSlices(slices),
                     params.x.dtype};
  const LaunchShape shape = {call.slices.grid(params.rows),
                             round_up(ceil_div(row_threads, slices), kWarpSize)};
  if (!by_octets) return launch<gate_any_length_kernel<kFunction>>(gpu, shape, call);
  with_float_type(params.x.dtype, [&](auto dtype) {
    launch<gate_kernel<kFunction, decltype(dtype)::value>>(gpu, shape, call);
  });
}

}  // namespace

void activate_and_mul(const GateParams& params, const Gpu& gpu) {
  switch (params.function) {
    case Function::silu: return launch_gate<Function::silu>(params, gpu);
    case Function::gelu: return launch_gate<Function::gelu>(params, gpu);
    case Function::gelu_tanh: return launch_gate<Function::gelu_tanh>(params, gpu);
  }
}

}  // namespace decodeops::activation
