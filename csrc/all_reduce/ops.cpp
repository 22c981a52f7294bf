// Schema and checks of the all_reduce family.
#include "all_reduce/kernels.h"
#include "binding/checks.h"
#include "binding/in_place.h"
#include "binding/registry.h"
#include "binding/to_views.h"
#include "core/host_link.h"

namespace decodeops::all_reduce {
namespace {

using namespace binding;

constexpr int kMaxMailboxBytes = 1 << 22;
constexpr double kMaxTimeout = 3600;

// Also notes their sizes in the parameters.
void check_buffers(Call& call, AllReduceParams& params) {
  constexpr const char* kLayout = "[channels, 2, ranks, mailbox_bytes]";
  const std::vector<Tensor>& buffers = call.tensors("buffers");
  if (buffers.size() < 2 || buffers.size() > kMaxRanks) {
    call.label("buffers").must_be("a list of 2 to ", kMaxRanks, " tensors, one for each rank, got ",
                                  buffers.size());
  }
  const Tensor& first = buffers[0];
  expect_rank(first, 4, kLayout);
  params.ranks = static_cast<int>(buffers.size());
  params.channels = expect_count(first, "channels", first.size(0), 1, kMaxChannels);
  const int mailbox_bytes =
      expect_count(first, "bytes in a mailbox", first.size(3), kHeaderBytes + kVectorBytes, kMaxMailboxBytes);
  if (mailbox_bytes % kVectorBytes != 0) {
    first.label().must_be("of a shape with a multiple of ", kVectorBytes, " bytes in a mailbox, got ",
                          first.shape());
  }
  params.payload_bytes = mailbox_bytes - kHeaderBytes;
  for (const Tensor& buffer : buffers) {
    expect_device_of(buffer, call.tensor("x"));
    expect_type(buffer, {Type::u8});
    expect_shape(buffer, {params.channels, 2, params.ranks, mailbox_bytes}, kLayout);
    expect_aligned_rows(buffer, kVectorBytes,
                        /*needs_alignment=*/true);  // The reference reads whole words too
  }
}

int64_t expect_timeout_ns(const Call& call) {
  const double seconds = *call.real("timeout");
  if (!(seconds > 0 && seconds <= kMaxTimeout)) {
    call.label("timeout").must_be("above 0 and at most ", kMaxTimeout, " seconds, got ", seconds);
  }
  return static_cast<int64_t>(seconds * 1e9);
}

// The GPU must be current.
Strided<int, 2> reachable_faults(const Tensor& faults, Device device) {
  Strided<int, 2> view = strided<int, 2>(faults);
  if (faults.device().is_cuda()) return view;
  view.data = static_cast<int*>(host_link::pinned_address(faults.data()));
  if (!view.data) faults.label().must_be("on ", device, " or in pinned memory, got pageable memory on cpu");
  return view;
}

void all_reduce_op(Call& call) {
  const Tensor& x = call.tensor("x");
  const Tensor& faults = call.tensor("faults");
  AllReduceParams params;
  expect_float(x);
  expect_rows(x, "[..., H]");
  params.elements = expect_count(x, "elements", x.elements(), 0, kMaxElements);
  if (x.device() != call.device())
    x.label().must_be("on ", call.device(), " as other arguments are, got ", x.device());
  check_buffers(call, params);
  if (faults.device().is_cuda()) expect_device_of(faults, x);
  expect_type(faults, {Type::i32});
  expect_shape(faults, {params.ranks, kFaults}, "[ranks, 2]");
  params.rank = expect_within(call, "rank", 0, params.ranks - 1);
  params.timeout_ns = expect_timeout_ns(call);
  if (!call.runs_kernels()) return;

  if (params.elements == 0) return;
  const Gpu gpu = call.gpu();
  params.faults = reachable_faults(faults, x.device());
  for (int i = 0; i < params.ranks; ++i) params.buffers[i] = strided<char, 3>(call.tensors("buffers")[i]);
  Tensor working_x = working_view(x);
  make_dense(working_x);
  params.x = working_x.data();
  params.dtype = dtype_of(x);
  params.two_shot = call.flag("two_shot");
  all_reduce(params, gpu);
  write_back(x, working_x);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(DECODEOPS_NAMESPACE, m) {
  define_across_devices<all_reduce_op>(
      m,
      "all_reduce(Tensor(a!) x, Tensor(b!)[] buffers, Tensor(c!) faults, int rank, *, bool two_shot=False, "
      "float timeout=60.0) -> ()");
}

}  // namespace decodeops::all_reduce
