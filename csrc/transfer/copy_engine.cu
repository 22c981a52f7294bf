// transfer_kv by the copy engine. Each copy has a fixed cost, so neighbouring rows are joined into runs.
#include <algorithm>
#include <optional>

#include "core/host_link.h"
#include "transfer/kernels.h"

namespace decodeops::transfer {
namespace {

constexpr size_t kBatchCopies = 1024;  // The engine works on one batch while the host queues the next

// Bytes that are contiguous in both pools of a pair.
struct Run {
  int64_t dst, src, bytes;
};

std::optional<int64_t> entry_offset(const PoolLayout& pool, const Indices& slots, int entry) {
  const int64_t slot = slots.is_64_bit ? static_cast<const int64_t*>(slots.data)[entry]
                                       : static_cast<const int32_t*>(slots.data)[entry];
  if (slot < 0 || slot >= pool.slots) return std::nullopt;
  return slot / pool.page_size * pool.page_stride + slot % pool.page_size * pool.slot_stride;
}

std::vector<Run> find_runs(const TransferParams& params) {
  std::vector<Run> runs;
  for (int row = 0; row < params.rows; ++row) {
    for (int entry = 0; entry < params.entries; ++entry) {
      const std::optional<int64_t> dst = entry_offset(params.dst, params.dst_slots, entry);
      const std::optional<int64_t> src = entry_offset(params.src, params.src_slots, entry);
      if (!dst || !src) continue;
      const Run run = {*dst + row * params.dst.row_stride, *src + row * params.src.row_stride,
                       params.row_bytes};
      Run* last = runs.empty() ? nullptr : &runs.back();
      if (last && last->dst + last->bytes == run.dst && last->src + last->bytes == run.src) {
        last->bytes += run.bytes;
      } else {
        runs.push_back(run);
      }
    }
  }
  return runs;
}

}  // namespace

void transfer_by_copy_engine(const TransferParams& params, const Gpu& gpu) {
  std::vector<void*> dst, src;
  std::vector<size_t> bytes;
  const auto flush = [&] {
    host_link::queue_copies(dst.data(), src.data(), bytes.data(), bytes.size(), gpu.stream);
    dst.clear(), src.clear(), bytes.clear();
  };
  for (const Run& run : find_runs(params)) {
    for (const PoolPair& pair : params.pairs) {
      if (pair.dst + run.dst == pair.src + run.src) continue;  // CUDA forbids a copy onto itself
      dst.push_back(pair.dst + run.dst);
      src.push_back(const_cast<char*>(pair.src) + run.src);
      bytes.push_back(run.bytes);
      if (bytes.size() == kBatchCopies) flush();
    }
  }
  if (!bytes.empty()) flush();
}

}  // namespace decodeops::transfer
