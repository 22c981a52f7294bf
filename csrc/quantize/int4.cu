// dequantize_int4: expands signed nibbles, and undoes an activation order.
#include "quantize/kernels.h"
#include "quantize/tiling.cuh"

namespace decodeops::quantize {
namespace {

struct Call : DequantizeInt4Params {
  Tiling tiling;
  Divisor group;
  int* sources = nullptr;    // [K]: the inverse of x_perm, negative where it has none
  bool stages_rows = false;  // Whether a block's rows of codes fit in shared memory
};

// A group's scale and zero point.
template <DType kScale>
class Decoder {
 public:
  Decoder() = default;

  __device__ Decoder(const Call& call, int row, int group)
      : scale_(load_float(row_at(call.scales, row), group, kScale)),
        zero_(as_mantissa(8 + (call.zeros.data ? element_at(call.zeros, row, group) : 0))) {}

  __device__ float operator()(uint32_t codes, int i) const {
    return (as_mantissa((codes >> 4 * i & 0xF) ^ 8) - zero_) * scale_;
  }

 private:
  // 1.5 * 2^23 + value, without the slow conversion unit. The constant cancels exactly in a difference.
  __device__ static float as_mantissa(int value) { return bits_as<float>(0x4B400000 + value); }

  float scale_, zero_;
};

__device__ inline const uint8_t* codes_of(const Call& call, int row) {
  return &element_at(call.weight, 0, row);
}

template <DType kScale>
__global__ void __launch_bounds__(kThreads) dequantize_int4_kernel(const __grid_constant__ Call call) {
  const Strip strip = call.tiling.strip();
  const int group = call.group.divide(8 * strip.octet);
  wait_for_prior_kernels();

  uint32_t codes[kThreadRows];
  Decoder<kScale> decoders[kThreadRows];
#pragma unroll
  for (int r = 0; r < kThreadRows; ++r)
    codes[r] = at<uint32_t>(codes_of(call, strip.row(r)) + 4 * strip.octet);
#pragma unroll
  for (int r = 0; r < kThreadRows; ++r) decoders[r] = Decoder<kScale>(call, strip.row(r), group);
#pragma unroll
  for (int r = 0; r < kThreadRows; ++r) {
    Octet values;
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = decoders[r](codes[r], i);
    if (r < strip.live_rows) store_octet(row_at(call.out, strip.row(r)), strip.octet, call.out.dtype, values);
  }
}

// Inverts x_perm in three launches. Of several entries that name one column, any may win the claim, and
// the losers then void it. So the result repeats, and needs no atomics.
enum class Step { clear, claim, contest };

template <Step kStep>
__global__ void __launch_bounds__(kThreads) invert_kernel(const __grid_constant__ Call call) {
  const int source = blockIdx.x * kThreads + threadIdx.x;
  wait_for_prior_kernels();
  let_next_kernel_start();
  if (source >= call.k) return;
  const int column = kStep == Step::clear ? source : load_index(call.x_perm, source);
  if (column < 0 || column >= call.k) return;
  if (kStep == Step::contest && call.sources[column] == source) return;
  call.sources[column] = kStep == Step::claim ? source : -1;
}

// Gathers, so that the stores stay whole. A block takes entire rows and keeps their codes in shared memory,
// where a scattered read costs a bank conflict rather than a sector.
template <DType kScale>
__global__ void __launch_bounds__(kThreads)
    dequantize_int4_permuted_kernel(const __grid_constant__ Call call) {
  const int first_row = blockIdx.x * kThreadRows, rows = min(kThreadRows, call.n - first_row);
  const int row_bytes = call.k / 2;
  wait_for_prior_kernels();

  const uint8_t* codes = codes_of(call, first_row);
  int64_t stride = call.weight.stride[1];
  if (call.stages_rows) {
    char* staged = dynamic_shared();
    for (int r = 0; r < rows; ++r) {
      for (int byte = 16 * threadIdx.x; byte < row_bytes; byte += 16 * kThreads) {
        copy_async<16>(shared_address(staged + r * row_bytes + byte), codes + r * stride + byte);
      }
    }
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
    codes = reinterpret_cast<const uint8_t*>(staged);
    stride = row_bytes;
  }

  for (int octet = threadIdx.x; octet < call.k / 8; octet += kThreads) {
    const int4 low = at<int4>(call.sources + 8 * octet), high = at<int4>(call.sources + 8 * octet + 4);
    const int sources[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    for (int r = 0; r < rows; ++r) {
      Octet values;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int source = max(sources[i], 0);
        const Decoder<kScale> decoder(call, first_row + r, call.group.divide(source));
        const float value = decoder(codes[r * stride + source / 2], source % 2);
        values[i] = sources[i] < 0 ? NAN : value;
      }
      store_octet(row_at(call.out, first_row + r), octet, call.out.dtype, values);
    }
  }
}

template <DType kScale>
void launch_kernels(Call call, const Gpu& gpu) {
  if (!call.x_perm.data) return launch<dequantize_int4_kernel<kScale>>(gpu, call.tiling.shape(), call);

  const int staged_bytes = kThreadRows * call.k / 2;
  call.stages_rows = staged_bytes <= gpu.device.max_shared_bytes;
  call.sources = static_cast<int*>(gpu.scratch(call.k * sizeof(int)));
  const LaunchShape by_column = {dim3(ceil_div(call.k, kThreads)), kThreads};
  launch<invert_kernel<Step::clear>>(gpu, by_column, call);
  launch<invert_kernel<Step::claim>>(gpu, by_column, call);
  launch<invert_kernel<Step::contest>>(gpu, by_column, call);
  launch<dequantize_int4_permuted_kernel<kScale>>(
      gpu, {dim3(ceil_div(call.n, kThreadRows)), kThreads, call.stages_rows ? staged_bytes : 0}, call);
}

}  // namespace

void dequantize_int4(const DequantizeInt4Params& params, const Gpu& gpu) {
  const Call call = {params, Tiling(params.n, params.k), Divisor(params.group_size)};
  with_float_type(params.scales.dtype,
                  [&](auto scale) { launch_kernels<decltype(scale)::value>(call, gpu); });
}

}  // namespace decodeops::quantize
