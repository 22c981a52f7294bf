// The merge of latent attention's partial results, when there are many.
//
// merge_splits gives a warp to every slice of every row, and with rows of 512 most of those warps could not
// wait beside the attention kernel. Here blocks stand at the boundaries between workers instead. A request of
// n parts crosses n - 1 boundaries, whose blocks deal out its slices, so none reads more than two parts'
// worth.
#include "attention/latent/merge.cuh"

#include "attention/parts.cuh"
#include "attention/splits.cuh"
#include "device/launch.cuh"

namespace decodeops::attention::latent {
namespace {

constexpr int kRowsPerBlock = 8;
constexpr int kPartsAtOnce = 4;  // For a lane. With more parts than that, a warp splits into teams
constexpr int kFours = kLatentSize / (4 * kWarpSize);  // A lane's groups of four columns

// A row has as many slices as a warp has teams. Every team takes some of the parts of a slice.
struct Teams {
  int count_log2, count, size, own;

  __device__ explicit Teams(int parts) {
    count_log2 = min(5, 32 - __clz((parts - 1) / kPartsAtOnce));
    count = 1 << count_log2;
    size = kWarpSize >> count_log2;
    own = lane_id() >> (5 - count_log2);
  }

  __device__ int first_column(int slice) const {
    return 4 * (slice * kFours * size + (lane_id() & (size - 1)));
  }
};

// A lane's columns of one row, summed over its team's parts. All teams have the same maximum, so that in the
// end their sums need only be added.
struct SliceSum {
  Softmax softmax;
  alignas(16) float values[4 * kFours] = {};

  __device__ void add(const SliceSum (&parts)[kPartsAtOnce], const Teams& teams) {
    float max = softmax.max;
#pragma unroll
    for (const SliceSum& part : parts) max = fmaxf(max, part.softmax.max);
    across_teams(teams.size, [&](auto other) { max = fmaxf(max, other(max)); });
    const float kept = fast_exp2(softmax.max - max);
    softmax = {max, softmax.sum * kept};
#pragma unroll
    for (float& value : values) value *= kept;
#pragma unroll
    for (const SliceSum& part : parts) {
      const float weight = fast_exp2(part.softmax.max - max);
      softmax.sum += weight * part.softmax.sum;
#pragma unroll
      for (int k = 0; k < 4 * kFours; ++k) values[k] += weight * part.values[k];
    }
  }

  __device__ void add_other_teams(const Teams& teams) {
    across_teams(teams.size, [&](auto other) {
      softmax.sum += other(softmax.sum);
#pragma unroll
      for (float& value : values) value += other(value);
    });
  }
};

__device__ SliceSum sum_parts(const DecodeCall& call, const Parts& parts, const Teams& teams, int row,
                              int column) {
  SliceSum total;
#pragma unroll 1
  for (int first = 0; first < parts.count; first += teams.count * kPartsAtOnce) {
    const auto part = [&](int i) { return first + i * teams.count + teams.own; };
    // Addresses first, so that only the loads are left for after the wait.
    const Softmax* softmaxes[kPartsAtOnce];
    const float4* values[kPartsAtOnce];
#pragma unroll
    for (int i = 0; i < kPartsAtOnce; ++i) {
      const int slot = worker_slot(parts.origin + part(i), part(i) == 0);
      const uint64_t partial = static_cast<uint32_t>(call.partial_row(slot, 0, 0) + row);
      softmaxes[i] = pinned(call.partial_softmax + partial);
      values[i] = pinned(&at<float4>(call.partial_values + partial * kLatentSize + column));
    }
    wait_for_prior_kernels();
    SliceSum loaded[kPartsAtOnce];
#pragma unroll
    for (int i = 0; i < kPartsAtOnce; ++i) {
      if (part(i) >= parts.count) continue;
      loaded[i].softmax = *softmaxes[i];
#pragma unroll
      for (int j = 0; j < kFours; ++j) at<float4>(&loaded[i].values[4 * j]) = values[i][j * teams.size];
    }
    total.add(loaded, teams);
  }
  total.add_other_teams(teams);
  return total;
}

__global__ void __launch_bounds__(kMergeWarps* kWarpSize, 4)
    merge_latents_kernel(const __grid_constant__ MergeSplitsCall call) {
  let_next_kernel_start();
  const PendingFloat pending_scale(call.v_scale, 0);
  const Parts parts = block_finds_parts<true>(call, blockIdx.x);
  if (parts.count == 0) return leave_without_work();
  const float v_scale = pending_scale.get(call.v_scale, 1);
  const DType dtype = call.out.dtype == DType::f16 ? DType::f16 : DType::bf16;  // Spares the stores a branch

  const Teams teams(parts.count);
  const int boundaries = parts.count - 1, warps = boundaries * gridDim.y * kMergeWarps;
  const int warp = (warp_id() * gridDim.y + blockIdx.y) * boundaries + blockIdx.x - parts.origin;
  const int slices = parts.q_len * call.q_heads * teams.count;
  if (warp >= slices) return leave_without_work();
#pragma unroll 1
  for (int slice = warp; slice < slices; slice += warps) {
    const int row = slice >> teams.count_log2, column = teams.first_column(slice & (teams.count - 1));
    const int q_token = call.group.divide(row);
    const ResultRow result(call, parts.q_begin + q_token, row - q_token * call.q_heads);
    char* const out = pinned(result.values);

    SliceSum total = sum_parts(call, parts, teams, row, column);
    if (teams.own != 0) continue;
    const float factor = normaliser(total.softmax, v_scale);
#pragma unroll
    for (float& value : total.values) value *= factor;
#pragma unroll
    for (int j = 0; j < kFours; ++j)
      store_columns(out, column + 4 * j * teams.size, dtype, at<float4>(&total.values[4 * j]));
    if (column == 0 && call.lse.data) *result.lse = log_sum_of(call, total.softmax);
  }
}

}  // namespace

void merge(const DecodeCall& decode, const Gpu& gpu) {
  // merge_splits is quicker while its warps are few, and it alone keeps the order that batch_invariant needs.
  const int rows = decode.q_heads * decode.max_q_len;
  const bool is_small = int64_t{decode.requests} * rows < gpu.device.multiprocessors && rows <= 64;
  if (decode.batch_invariant || decode.workers.value == 1 || is_small) return merge_splits(decode, gpu);
  MergeSplitsCall call;
  static_cast<DecodeCall&>(call) = decode;
  const dim3 grid(call.workers.value - 1, ceil_div(rows, kRowsPerBlock));
  launch<merge_latents_kernel>(gpu, {grid, kMergeWarps * kWarpSize, sizeof(Parts)}, call);
}

}  // namespace decodeops::attention::latent
