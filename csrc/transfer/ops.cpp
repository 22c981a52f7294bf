// Schema and checks of transfer_kv, whose tensors may lie on the host and on a GPU.
#include <algorithm>
#include <tuple>
#include <utility>

#include "binding/checks.h"
#include "binding/registry.h"
#include "binding/to_views.h"
#include "core/host_link.h"
#include "transfer/kernels.h"

namespace decodeops::transfer {
namespace {

using namespace binding;

constexpr int kAlignment = 8;
constexpr int64_t kMaxEntryBytes = 1 << 30;
constexpr int64_t kMaxPairBytes = int64_t{1} << 32;  // The kernel counts its tiles in an int

int64_t slots_of(const Tensor& pool) { return pool.size(0) * (pool.rank() == 4 ? pool.size(1) : 1); }
int64_t row_bytes_of(const Tensor& pool) { return pool.size(-1) * pool.element_bytes(); }
int64_t entry_bytes_of(const Tensor& pool) { return pool.size(-2) * row_bytes_of(pool); }

void expect_pool(const Tensor& pool, Device device) {
  if (pool.device().is_cuda() && pool.device() != device) {
    pool.label().must_be("on ", device, " or the host, got ", pool.device());
  }
  expect_type(pool,
              {Type::f16, Type::bf16, Type::f32, Type::e4m3, Type::e5m2, Type::e2m1x2, Type::u8, Type::i8});
  if (pool.rank() != 3)
    expect_rank(pool, 4, "[slots, heads, head_size] or [pages, page_size, heads, head_size]");
  expect_count(pool, "slots", slots_of(pool), 0, kMaxInt);
  expect_count(pool, "bytes in a slot", entry_bytes_of(pool), kAlignment, kMaxEntryBytes);
  if (row_bytes_of(pool) % kAlignment != 0) {
    pool.label().must_be("of a shape with a multiple of ", kAlignment, " bytes in a head, got ",
                         pool.shape());
  }
  expect_aligned_rows(pool, kAlignment, backend::runs_kernels(device));
}

void expect_pair(const Tensor& dst, const Tensor& src, const Tensor& slots, Device device) {
  expect_pool(dst, device);
  expect_pool(src, device);
  expect_type_of(src, dst);
  if (src.size(-2) != dst.size(-2) || src.size(-1) != dst.size(-1)) {
    src.label().must_be("of a shape that ends in ", Dims{dst.size(-2), dst.size(-1)}, " as dst's does, got ",
                        src.shape());
  }
  expect_count(slots, "entries", slots.size(0), 0, static_cast<int>(kMaxPairBytes / entry_bytes_of(dst)));
}

void expect_slots(const Tensor& slots, Device device, bool copy_engine) {
  if (copy_engine && slots.device().is_cuda()) {
    slots.label().must_be("on cpu for the copy engine, got ", slots.device());
  }
  if (!copy_engine && slots.device() != device) {
    slots.label().must_be("on ", device, " without copy_engine, got ", slots.device());
  }
  expect_indices(slots);
  expect_rank(slots, 1, "[entries]");
}

// A pool may be a view that runs past the end of what was pinned, so both of its ends are looked up.
char* address_on_gpu(const Tensor& pool) {
  char* first = static_cast<char*>(pool.data());
  if (pool.device().is_cuda()) return first;
  void* address = host_link::pinned_address(first);
  if (!address || !host_link::pinned_address(first + pool.span_bytes() - 1)) {
    pool.label().must_be("on the GPU or in pinned memory, got pageable memory");
  }
  return static_cast<char*>(address);
}

PoolLayout layout_of(const Tensor& pool) {
  const int64_t bytes = pool.element_bytes();
  const bool is_paged = pool.rank() == 4;
  return {pool.stride(0) * bytes, is_paged ? pool.stride(1) * bytes : 0, pool.stride(-2) * bytes,
          is_paged ? static_cast<int>(pool.size(1)) : 1, static_cast<int>(slots_of(pool))};
}

// All but the slots and the addresses.
TransferParams describe(const Tensor& dst, const Tensor& src) {
  TransferParams params;
  params.dst = layout_of(dst);
  params.src = layout_of(src);
  params.rows = static_cast<int>(dst.size(-2));
  params.row_bytes = static_cast<int>(row_bytes_of(dst));
  if (params.dst.row_stride == params.row_bytes && params.src.row_stride == params.row_bytes) {
    params.row_bytes *= std::exchange(params.rows, 1);
  }
  params.touches_host = dst.device() != src.device() || !dst.device().is_cuda();
  return params;
}

bool are_alike(const TransferParams& a, const TransferParams& b) {
  const auto layout = [](const PoolLayout& pool) {
    return std::tie(pool.page_stride, pool.slot_stride, pool.row_stride, pool.page_size, pool.slots);
  };
  return layout(a.dst) == layout(b.dst) && layout(a.src) == layout(b.src) && a.rows == b.rows &&
         a.row_bytes == b.row_bytes && a.touches_host == b.touches_host;
}

std::vector<TransferParams> group_pairs(const std::vector<Tensor>& dst, const std::vector<Tensor>& src) {
  std::vector<TransferParams> groups;
  for (size_t i = 0; i < dst.size(); ++i) {
    if (dst[i].elements() == 0 || src[i].elements() == 0) continue;
    const TransferParams params = describe(dst[i], src[i]);
    auto group =
        std::find_if(groups.begin(), groups.end(), [&](auto& other) { return are_alike(params, other); });
    if (group == groups.end()) group = groups.insert(group, params);
    group->pairs.push_back({address_on_gpu(dst[i]), address_on_gpu(src[i])});
  }
  return groups;
}

void transfer_kv_op(Call& call) {
  const std::vector<Tensor>& dst = call.tensors("dst");
  const std::vector<Tensor>& src = call.tensors("src");
  Tensor& dst_slots = call.tensor("dst_slots");
  Tensor& src_slots = call.tensor("src_slots");
  const bool copy_engine = call.flag("copy_engine");
  expect_slots(dst_slots, call.device(), copy_engine);
  expect_slots(src_slots, call.device(), copy_engine);
  expect_shape(src_slots, dst_slots.shape(), "[entries]");
  if (src.size() != dst.size()) {
    call.label("src").must_be("a list of ", dst.size(), " pools as dst is, got ", src.size());
  }
  for (size_t i = 0; i < dst.size(); ++i) expect_pair(dst[i], src[i], dst_slots, call.device());
  const int max_blocks = call.integer("max_blocks") ? expect_within(call, "max_blocks", 1, kMaxInt) : 0;
  if (copy_engine && max_blocks)
    call.label("max_blocks").must_be("None for the copy engine, got ", max_blocks);
  if (!call.runs_kernels()) return;
  if (dst_slots.elements() == 0) return;

  const Gpu gpu = call.gpu();
  if (copy_engine && host_link::is_capturing(gpu.stream)) {
    call.label("copy_engine")
        .must_be("False in a CUDA graph, whose replays would not read the slots, got True");
  }
  for (TransferParams& params : group_pairs(dst, src)) {
    params.dst_slots = indices(dst_slots);
    params.src_slots = indices(src_slots);
    params.entries = static_cast<int>(dst_slots.size(0));
    copy_engine ? transfer_by_copy_engine(params, gpu) : transfer_by_kernel(params, max_blocks, gpu);
  }
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(DECODEOPS_NAMESPACE, m) {
  define_across_devices<transfer_kv_op>(
      m,
      "transfer_kv(Tensor(a!)[] dst, Tensor[] src, Tensor dst_slots, Tensor src_slots, *, "
      "bool copy_engine=False, int? max_blocks=None) -> ()")
      .allow_alias("dst", "src");
}

}  // namespace decodeops::transfer
