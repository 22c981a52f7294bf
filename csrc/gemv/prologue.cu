// Packs x in a launch of its own: its gate or norm, x_perm, and then quantising or a change of dtype.
#include <algorithm>

#include "device/byte_codes.cuh"
#include "device/launch.cuh"
#include "gemv/launchers.cuh"
#include "gemv/x_row.cuh"

namespace decodeops::gemv {
namespace {

constexpr int kGroupOctets = kScaleBlock / 8;

// A block takes a row.
template <class Row>
class RowPacker : Row {
  using Row::call_, Row::shared_, Row::x_, Row::octets_;
  static constexpr bool kIsAny = std::is_same_v<Row, AnyRow>;

 public:
  using Row::Row;

  __device__ void run() {
    if (kIsAny && call_.only_arranges) return call_.operand == DType::i8 ? copy<2>() : copy<4>();
    this->prepare();
    bytes_of(call_.operand) == 1 ? quantize() : convert();
  }

 private:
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
    const int terms_log2 = kIsAny ? call_.terms_log2 : 0;
    this->for_each_octet([&](int i, Octet x) {
#pragma unroll 1
      for (int term = 0; term < 1 << terms_log2; ++term) {
        store_chunk<4>(row_at(call_.packed, blockIdx.y, (blockIdx.x << terms_log2) + term), i,
                       pack_octet(terms_log2 ? take_term(x) : x, call_.operand));
      }
    });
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
    float* scales = &element_at(call_.scales, blockIdx.y, blockIdx.x, 0);
    float scale = call_.quantization == Quantization::tensor ? *call_.given_scale : 1;
    if (call_.quantization == Quantization::row) {
      uint32_t largest = 0;
      this->for_each_octet([&](int, const Octet& x) { largest = max(largest, largest_magnitude(x)); });
      largest = reduce_block(largest, 0u, shared_.by_warp[1],
                             [](uint32_t mine) { return __reduce_max_sync(kAllLanes, mine); });
      scale = scale_for(largest, is_int8, false);
      if (threadIdx.x == 0) *scales = scale;
    }
    uint2* codes = &at<uint2>(row_at(call_.packed, blockIdx.y, blockIdx.x));
    float reciprocal = __frcp_rn(scale);
    this->for_each_octet([&](int i, const Octet& x) {
      if (by_group) {
        scale = scale_for(max_lanes<1, kGroupOctets>(largest_magnitude(x)), is_int8,
                          call_.quantization == Quantization::group_e8m0);
        if (i % kGroupOctets == 0 && i < octets_) scales[i / kGroupOctets] = scale;
        reciprocal = __frcp_rn(scale);
      }
      if (i < octets_)
        codes[i] = is_int8 ? encode<true, true>(x, reciprocal) : encode<false, true>(x, reciprocal);
    });
  }
};

// The grid is [row, matrix].
template <class Row>
__global__ void __launch_bounds__(kMostPackThreads) pack_x_kernel(const __grid_constant__ PackCall call) {
  warm_parameters(call);
  RowPacker<Row> packer(call);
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
  const int octets = problem.k / 8;
  const bool is_held = bytes_of(call.x.dtype) == 2 && !call.x_perm.data && !call.only_arranges &&
                       (!call.norm_weight.data || call.norm_weight.dtype == call.x.dtype) &&
                       octets <= HeldRow::kOctets * kMostPackThreads;
  // Many rows fill the GPU with smaller blocks. The threads also set the order of a norm's sum.
  const bool is_few = rows < gpu.device.multiprocessors / 4 && !problem.batch_invariant;
  const int threads = is_few    ? std::min(octets, kMostPackThreads)
                      : is_held ? ceil_div(octets, HeldRow::kOctets)
                                : std::min(octets, kMostPackThreads / 2);
  const LaunchShape shape = {dim3(problem.x_rows(), problem.x_matrices()), round_up(threads, kWarpSize),
                             static_cast<int>(call.stages_row ? staged_bytes : sizeof(PackShared))};
  is_held ? launch<pack_x_kernel<HeldRow>>(gpu, shape, call)
          : launch<pack_x_kernel<AnyRow>>(gpu, shape, call);

  Problem packed = problem;
  packed.prologue = {};
  packed.x = call.packed;
  packed.x_length = static_cast<int>(route.quantizes_x ? problem.k : length);
  if (scales) packed.x_scales = {call.scales.data, {rows * scales, scales, scales > 1}};
  packed.constant_weights = true;  // The packing has waited for whatever wrote them
  return packed;
}

}  // namespace decodeops::gemv
