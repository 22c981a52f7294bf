#include "gemv/many_rows.h"

#include <vector>

#define DECODEOPS_QUOTE(text) #text
#define DECODEOPS_QUALIFY(space, op) DECODEOPS_QUOTE(space) "::" op

namespace decodeops::gemv {
namespace {

using namespace binding;
namespace ivalue = torch::stable::detail;

StableIValue required(const Tensor& tensor) { return ivalue::from(tensor.new_handle()); }

StableIValue optional(const Tensor& tensor) {
  return ivalue::from(tensor ? std::optional(required(tensor)) : std::nullopt);
}

// torch refuses the out form of an op whose inputs have gradients.
Tensor detached(const Tensor& tensor) {
  return tensor ? tensor.view(tensor.shape(), tensor.strides()) : Tensor();
}

StableIValue x_dtype(Call& call) {
  const bool is_half = call.tensor("x").type() == Type::f16;
  return ivalue::from(std::optional(is_half ? aoti_torch_dtype_float16() : aoti_torch_dtype_bfloat16()));
}

// The op takes over the arguments.

Tensor dispatch(const Call& call, const char* op, const char* overload, std::vector<StableIValue> stack) {
  const Label label = call.label("a result");
  if (torch_call_dispatcher(op, overload, stack.data(), TORCH_ABI_VERSION) != TORCH_SUCCESS) {
    fail(label.op, ": ", op, " failed, perhaps for lack of memory");
  }
  return {ivalue::to<AtenTensorHandle>(stack[0]), label};
}

}  // namespace

bool suits_torch(Call& call, const Problem& problem, int most_rows) {
  const Tensor &x = call.tensor("x"), &bias = call.tensor("bias");
  return problem.m > most_rows && !problem.batch_invariant && !problem.x_perm.data && !problem.gated &&
         !problem.residual.data && call.tensor("weight").rank() == 2 && bytes_of(problem.x.dtype) == 2 &&
         problem.out.dtype == problem.x.dtype && (!bias || bias.type() == x.type());
}

Tensor dequantized_int4(Call& call) {
  return dispatch(
      call, DECODEOPS_QUALIFY(DECODEOPS_NAMESPACE, "dequantize_int4"), "",
      {required(call.tensor("weight")), required(call.tensor("scales")), optional(call.tensor("zeros")),
       ivalue::from(call.integer("group_size")), optional({}), x_dtype(call)});
}

Tensor dequantized_fp4(Call& call) {
  return dispatch(call, DECODEOPS_QUALIFY(DECODEOPS_NAMESPACE, "dequantize_fp4"), "",
                  {required(call.tensor("weight")), required(call.tensor("weight_scales")),
                   optional(call.tensor("alpha")), x_dtype(call)});
}

Tensor normalized_x(Call& call) {
  return dispatch(call, DECODEOPS_QUALIFY(DECODEOPS_NAMESPACE, "rmsnorm"), "",
                  {required(call.tensor("x")), required(call.tensor("norm_weight")),
                   ivalue::from(*call.real("norm_eps")), ivalue::from(false)});
}

// The out form is exempt from autocast, and on matrices it adds the bias before it rounds.
void multiply_by_torch(Call& call, const Problem& problem, const Tensor& weight, const Tensor& out) {
  const Tensor x = call.tensor("x").view({problem.m, problem.k}, {problem.x.stride[1], 1});
  const Tensor matrix = out.view({problem.m, problem.n}, {problem.n, 1});
  dispatch(
      call, "aten::linear", "out",
      {required(x), required(detached(weight)), optional(detached(call.tensor("bias"))), required(matrix)});
}

}  // namespace decodeops::gemv
