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
  const Tensor& y = call.tensor("y");
  Tensor& x = call.tensor("x");
  Tensor& x_indptr = call.tensor("x_indptr");
  Tensor& y_indptr = call.tensor("y_indptr");
  expect_type(y, {Type::u8});
  expect_rank(y, 1, "[bytes]");
  expect_type(x, {Type::boolean});
  expect_rank(x, 1, "[bits]");
  expect_indices(x_indptr);
  expect_rank(x_indptr, 1, "[segments + 1]");
  PackbitsParams params;
  params.segments = expect_count(x_indptr, "elements", x_indptr.size(0), 1, kMaxInt) - 1;
  expect_indices(y_indptr);
  expect_shape(y_indptr, x_indptr.shape(), "[segments + 1]");
  if (!call.runs_kernels()) return call.run_reference();
  if (params.segments == 0 || x.elements() == 0 || y.elements() == 0) return;

  Tensor working_y = working_view(y);
  align_rows(working_y, 1);
  align_rows(x, 1);
  params.x = static_cast<const uint8_t*>(x.data());
  params.y = static_cast<uint8_t*>(working_y.data());
  params.x_indptr = indices(x_indptr);
  params.y_indptr = indices(y_indptr);
  params.x_size = x.elements();
  params.y_size = y.elements();
  segment_packbits(params, call.gpu());
  write_back(y, working_y);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(DECODEOPS_NAMESPACE, m) {
  define<segment_packbits_op>(
      m, "segment_packbits(Tensor(a!) y, Tensor x, Tensor x_indptr, Tensor y_indptr) -> ()");
}

}  // namespace decodeops::speculative
