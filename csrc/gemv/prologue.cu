// Packs x in a launch of its own: its gate or norm, x_perm, and then quantising or a change of dtype.
#include <algorithm>

#include "device/block.cuh"
#include "device/byte_codes.cuh"
#include "device/launch.cuh"
#include "gemv/activation.cuh"
#include "gemv/launchers.cuh"

namespace decodeops::gemv {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kGroupOctets = kScaleBlock / 8;

struct PackCall : Prologue {
  Rows<2> x;
  int k = 0, terms_log2 = 0;
  DType operand = DType::bf16;
  Order order = Order::natural;
  Shuffle shuffle = Shuffle::none;
  bool only_arranges = false;
  bool stages_row = false;  // x_perm reads shared memory
  const float* given_scale = nullptr;
  Rows<2> packed = {};
  Strided<float, 3> scales = {};
};

struct PackShared {
  float by_warp[2][kWarpSize];
  uint4 chunks[kMostThreads];
  Octet row[1];  // And so on
};

// A block takes a row. Each pass over it works out its values anew, which costs little once it is in L1.
class RowPacker {
 public:
  __device__ explicit RowPacker(const PackCall& call)
      : call_(call),
        shared_(at<PackShared>(dynamic_shared())),
        x_(row_at(call.x, blockIdx.y, blockIdx.x)),
        octets_(call.k / 8) {}

  __device__ void run() {
    if (call_.only_arranges) return call_.operand == DType::i8 ? copy<2>() : copy<4>();
    if (call_.norm_weight.data) find_inverse_rms();
    if (call_.stages_row) {
#pragma unroll 1
      for (int i = threadIdx.x; i < octets_; i += blockDim.x) shared_.row[i] = in_own_order(i);
      __syncthreads();
    }
    bytes_of(call_.operand) == 1 ? quantize() : convert();
  }

 private:
  __device__ void find_inverse_rms() {
    float squares = 0;
#pragma unroll 2
    for (int i = threadIdx.x; i < octets_; i += blockDim.x) {
      prefetch_line(static_cast<const char*>(call_.norm_weight.data) +
                    8 * i * bytes_of(call_.norm_weight.dtype));
      for (const float value : load_octet(x_, i, call_.x.dtype).value) squares = fmaf(value, value, squares);
    }
    squares = reduce_block(squares, 0.0f, shared_.by_warp[0], [](float mine) { return sum_lanes(mine); });
    inverse_rms_ = rsqrtf(squares / call_.k + call_.norm_eps);
  }

  // An 8-bit x leaves its scales to the product. An FP4 one is exact in fp16 with them.
  __device__ Octet load(int octet) const {
    const DType dtype = call_.x.dtype;
    if (bytes_of(dtype) > 1) return load_octet(x_, octet, dtype);
    if (dtype != DType::e2m1x2)
      return unpack_octet(widen_octet<half>(at<uint2>(x_ + 8 * octet), dtype), DType::f16);
    const uint8_t scale = element_at(call_.fp4_scales, blockIdx.y, blockIdx.x, octet / 2);
    return unpack_octet(widen_fp4_octet(at<uint32_t>(x_ + 4 * octet), scale), DType::f16);
  }

  // The norm and the gate round as their own ops do.
  __device__ Octet in_own_order(int octet) const {
    Octet x = load(octet);
    if (call_.norm_weight.data) {
      const Octet weight = load_octet(call_.norm_weight.data, octet, call_.norm_weight.dtype);
#pragma unroll
      for (int i = 0; i < 8; ++i) x[i] = x[i] * weight[i] * inverse_rms_;
    } else if (call_.gate != Activation::none) {
      const Octet ups = load_octet(x_, octets_ + octet, call_.x.dtype);
      activate(call_.gate, x.value);
#pragma unroll
      for (int i = 0; i < 8; ++i) x[i] *= up_factor(call_.gate, ups[i]);
    } else {
      return x;
    }
    return call_.x.dtype == DType::f32 ? x : unpack_octet(pack_octet(x, call_.x.dtype), call_.x.dtype);
  }

  // An index out of range gives NaN.
  __device__ Octet permuted(int octet) const {
    Octet x;
    if (call_.stages_row) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int64_t source = load_wide_index(call_.x_perm, 8 * octet + i);
        x[i] = source >= 0 && source < call_.k ? at<float>(shared_.row[0].value + source) : NAN;
      }
      return x;
    }
#pragma unroll 1
    for (int i = 0; i < 8; ++i) {
      const int source = load_index(call_.x_perm, 8 * octet + i);
      const bool exists = source >= 0 && source < call_.k;
      const Octet around = in_own_order(exists ? source / 8 : 0);
#pragma unroll
      for (int j = 0; j < 7; ++j) x[j] = x[j + 1];
      x[7] = NAN;
#pragma unroll
      for (int j = 0; j < 8; ++j) x[7] = exists && j == source % 8 ? around[j] : x[7];
    }
    return x;
  }

  // Returns the leading bf16 term of x, and leaves the rest in x. Three add up to any fp32 value exactly.
  __device__ static Octet take_term(Octet& x) {
    Octet term = x;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      // Truncating cannot overflow, as rounding could.
      if (fabsf(x[i]) < INFINITY) term[i] = bits_as<float>(bits_as<uint32_t>(x[i]) & 0xFFFF0000);
      x[i] = fabsf(x[i]) < INFINITY ? x[i] - term[i] : 0;
    }
    return term;
  }

  // By whole warps, for a row that is padded with zeros to whole k-tiles. wgmma wants the words of a round's
  // four chunks transposed, so that each lane of a quad meets its own.
  template <int kRounds>
  __device__ void store_chunk(char* row, int chunk, uint4 words) const {
    constexpr int kChunks = 4 * kRounds;
    if (call_.order != Order::natural) {
      words = shuffled(words, call_.shuffle);
      const int own = threadIdx.x % kChunks, slot = slot_of(own, call_.order, kRounds);
      uint4* k_tile = shared_.chunks + threadIdx.x - own;
      uint32_t* place = &k_tile[slot / 4 * 4].x + slot % 4;
      __syncwarp();
      place[0] = words.x, place[4] = words.y, place[8] = words.z, place[12] = words.w;
      __syncwarp();
      words = k_tile[own];
    }
    if (chunk < ceil_div(call_.k, kTileInputs) * kChunks) at<uint4>(row + 16 * chunk) = words;
  }

  __device__ void convert() const {
#pragma unroll 1
    for (int i = threadIdx.x; i - lane_id() < octets_; i += blockDim.x) {
      Octet x = i >= octets_ ? Octet() : call_.x_perm.data ? permuted(i) : in_own_order(i);
#pragma unroll 1
      for (int term = 0; term < 1 << call_.terms_log2; ++term) {
        store_chunk<4>(row_at(call_.packed, blockIdx.y, (blockIdx.x << call_.terms_log2) + term), i,
                       pack_octet(call_.terms_log2 ? take_term(x) : x, call_.operand));
      }
    }
  }

  // For an x that needs nothing but the format's order.
  template <int kRounds>
  __device__ void copy() const {
    constexpr int kAtOnce = 4;
    const int chunks = call_.k * kRounds / 32;
    char* row = row_at(call_.packed, blockIdx.y, blockIdx.x);
#pragma unroll 1
    for (int first = threadIdx.x; first - lane_id() < chunks; first += kAtOnce * blockDim.x) {
      uint4 words[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (const int chunk = first + i * blockDim.x; chunk < chunks) words[i] = at<uint4>(x_ + 16 * chunk);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (const int chunk = first + i * blockDim.x; chunk - lane_id() < chunks)
          store_chunk<kRounds>(row, chunk, words[i]);
      }
    }
  }

  // As quantize_fp8 and quantize_int8 do.
  __device__ void quantize() const {
    const bool is_int8 = call_.operand == DType::i8, by_group = call_.quantization >= Quantization::group;
    float scale = call_.quantization == Quantization::tensor ? *call_.given_scale : 0;
    if (call_.quantization == Quantization::row) {
      uint32_t largest = 0;
#pragma unroll 1
      for (int i = threadIdx.x; i < octets_; i += blockDim.x)
        largest = max(largest, largest_magnitude(in_own_order(i)));
      largest = reduce_block(largest, 0u, shared_.by_warp[1],
                             [](uint32_t mine) { return __reduce_max_sync(kAllLanes, mine); });
      scale = scale_for(largest, is_int8, false);
      if (threadIdx.x == 0) element_at(call_.scales, blockIdx.y, blockIdx.x, 0) = scale;
    }
    uint2* codes = &at<uint2>(row_at(call_.packed, blockIdx.y, blockIdx.x));
#pragma unroll 1
    for (int i = threadIdx.x; i - lane_id() < octets_; i += blockDim.x) {
      const Octet x = i < octets_ ? in_own_order(i) : Octet();
      if (by_group) {
        scale = scale_for(max_lanes<1, kGroupOctets>(largest_magnitude(x)), is_int8,
                          call_.quantization == Quantization::group_e8m0);
        if (i % kGroupOctets == 0 && i < octets_)
          element_at(call_.scales, blockIdx.y, blockIdx.x, i / kGroupOctets) = scale;
      }
      const float reciprocal = __frcp_rn(scale);
      if (i < octets_)
        codes[i] = is_int8 ? encode<true, true>(x, reciprocal) : encode<false, true>(x, reciprocal);
    }
  }

  const PackCall& call_;
  PackShared& shared_;
  const char* const x_;
  const int octets_;
  float inverse_rms_ = 0;
};

// The grid is [row, matrix].
__global__ void __launch_bounds__(kMostThreads) pack_x_kernel(const __grid_constant__ PackCall call) {
  warm_parameters(call);
  RowPacker packer(call);
  wait_for_prior_kernels();
  let_next_kernel_start();  // Only now: the product reads the weights before its own wait
  packer.run();
}

int64_t packed_rows(const Problem& problem) { return int64_t{problem.x_rows()} << problem.terms_log2; }
int row_length(const Problem& problem) { return round_up(problem.k, kTileInputs); }

int scales_in_row(const Problem& problem, const Route& route) {
  const Quantization quantization = route.quantizes_x ? problem.prologue.quantization : Quantization::none;
  return quantization >= Quantization::group ? ceil_div(problem.k, kScaleBlock)
                                             : quantization == Quantization::row;
}

}  // namespace

int64_t packed_bytes(const Problem& problem, const Route& route) {
  const int64_t row_bytes =
      row_length(problem) * bytes_of(route.operand) + scales_in_row(problem, route) * sizeof(float);
  return round_up<int64_t>(problem.x_matrices() * packed_rows(problem) * row_bytes, 16);
}

Problem pack_x(const Problem& problem, const Weights& weights, const Route& route, char* scratch,
               const Gpu& gpu) {
  const int64_t rows = packed_rows(problem), length = row_length(problem),
                scales = scales_in_row(problem, route);
  PackCall call = {problem.prologue, problem.x, problem.k, problem.terms_log2, route.operand};
  if (route.kernel == Kernel::many_rows) {
    const FormatFacts format = format_facts(problem, weights, route.operand);
    call.order = format.order, call.shuffle = format.shuffle;
  }
  const int64_t staged_bytes = sizeof(PackShared) + problem.k * sizeof(float);
  call.stages_row = call.x_perm.data && staged_bytes <= gpu.device.max_shared_bytes;
  call.only_arranges = call.x.dtype == call.operand && !call.norm_weight.data && !call.x_perm.data &&
                       call.gate == Activation::none;
  call.given_scale = problem.x_scales.data;
  call.packed = {scratch, {rows * length, length}, route.operand};
  call.scales = {reinterpret_cast<float*>(row_at(call.packed, problem.x_matrices(), 0)),
                 {rows * scales, scales, scales > 1}};
  // Many rows fill the GPU with smaller blocks, which then leave room for the product to start.
  const int most_threads = rows < gpu.device.multiprocessors / 4 ? kMostThreads : kMostThreads / 2;
  const int threads =
      std::min(round_up(problem.k / 8, kWarpSize), problem.batch_invariant ? kMostThreads / 2 : most_threads);
  const int shared_bytes = static_cast<int>(call.stages_row ? staged_bytes : sizeof(PackShared));
  launch<pack_x_kernel>(gpu, {dim3(problem.x_rows(), problem.x_matrices()), threads, shared_bytes}, call);

  Problem packed = problem;
  packed.prologue = {};
  packed.x = call.packed;
  packed.x_length = static_cast<int>(route.quantizes_x ? problem.k : length);
  if (scales) packed.x_scales = {call.scales.data, {rows * scales, scales, scales > 1}};
  packed.constant_weights = true;  // The packing has waited for whatever wrote them
  return packed;
}

}  // namespace decodeops::gemv
