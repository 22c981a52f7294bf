// Schema and checks of segment_packbits.
#include "binding/checks.h"
#include "binding/in_place.h"
#include "binding/registry.h"
#include "binding/to_views.h"
#include "speculative/kernels.h"

namespace decodeops::speculative {
namespace {

using namespace binding;

void segment_packbits_op(Call& call) {
  const Tensor& out = call.tensor("out");
  Tensor& x = call.tensor("x");
  Tensor& x_indptr = call.tensor("x_indptr");
  Tensor& out_indptr = call.tensor("out_indptr");
  expect_type(out, {Type::u8});
  expect_rank(out, 1, "[bytes]");
  expect_type(x, {Type::boolean});
  expect_rank(x, 1, "[bits]");
  expect_indices(x_indptr);
  expect_rank(x_indptr, 1, "[segments + 1]");
  PackbitsParams params;
  params.segments = expect_count(x_indptr, "elements", x_indptr.size(0), 1, kMaxInt) - 1;
  expect_indices(out_indptr);
  expect_shape(out_indptr, x_indptr.shape(), "[segments + 1]");
  if (!call.runs_kernels()) return;
  if (params.segments == 0 || x.elements() == 0 || out.elements() == 0) return;

  Tensor working_out = working_view(out);
  align_rows(working_out, 1);
  align_rows(x, 1);
  params.x = static_cast<const uint8_t*>(x.data());
  params.out = static_cast<uint8_t*>(working_out.data());
  params.x_indptr = indices(x_indptr);
  params.out_indptr = indices(out_indptr);
  params.x_size = x.elements();
  params.out_size = out.elements();
  segment_packbits(params, call.gpu());
  write_back(out, working_out);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(DECODEOPS_NAMESPACE, m) {
  define<segment_packbits_op>(
      m, "segment_packbits(Tensor(a!) out, Tensor x, Tensor x_indptr, Tensor out_indptr) -> ()");
}

}  // namespace decodeops::speculative
