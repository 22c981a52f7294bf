// Chooses the kernel for a product. The thresholds are from an H200, and stand nowhere else.
#include "gemv/experts/kernels.h"
#include "gemv/kernels.h"

namespace decodeops::gemv {
namespace {

constexpr int kMostStripRows = 16;

// Sorting the pairs costs a few microseconds. That pays once a busy expert has more tokens than the
// few-tokens kernel multiplies at full speed, which is fewer where weights must be decoded.
bool pays_to_sort(int tokens, int pairs, int experts, WeightFormat format) {
  if (tokens <= 8) return false;
  return format == WeightFormat::plain ? pairs > 8 * experts : pairs >= 8 * experts || tokens > 32;
}

// Beyond so many rows cuBLAS is faster, even after paying to dequantise the weights.
int most_own_rows(const Problem& problem, const Weights& weights, const DeviceFacts& device) {
  // Its fast kernels need the rows of the result aligned.
  if (weights.format == WeightFormat::plain) return problem.n % 8 == 0 ? 16 : 384;
  if (!device.has_wgmma) return 384;
  if (weights.format != WeightFormat::int4) return 768;
  return has_short_groups(weights.group_size, problem.k) ? 384 : 2048;
}

}  // namespace

Kernel choose_kernel(const Problem& problem, const Weights& weights, bool suits_cublas,
                     const DeviceFacts& device) {
  if (problem.batch_invariant) return Kernel::many_rows;  // It alone adds in one order for any M
  if (weights.format == WeightFormat::bytes && problem.x.dtype == weights.dtype &&
      weights.dtype != DType::e5m2) {
    if (problem.m <= kMostStripRows) return Kernel::strips;
    if (weights.dtype == DType::i8 || device.has_wgmma) return Kernel::many_rows;  // On 8-bit tensor cores
  }
  if (suits_cublas && problem.m > most_own_rows(problem, weights, device)) return Kernel::cublas;
  return fits_narrow(problem, weights, device) ? Kernel::narrow : Kernel::many_rows;
}

ExpertKernel choose_kernel(const Problem& problem, const Routing& routing, const Weights& weights,
                           const DeviceFacts& device) {
  if (problem.batch_invariant) return ExpertKernel::few_tokens;
  if (problem.m == 1 && fits_lone_token(problem, routing, weights, device)) return ExpertKernel::lone_token;
  const int pairs = problem.m * routing.top_k;
  const bool can_sort = pairs <= kMaxSortedPairs && routing.first_expert <= kMaxSortedFirstExpert;
  return can_sort && pays_to_sort(problem.m, pairs, problem.batches, weights.format)
             ? ExpertKernel::many_rows
             : ExpertKernel::few_tokens;
}

}  // namespace decodeops::gemv
