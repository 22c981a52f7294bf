// Checks and views of the fusions that all products take.
#include "binding/checks.h"
#include "gemv/args.h"

namespace decodeops::gemv {

using namespace binding;

Activation expect_activation(const Call& call, const char* name) {
  return Activation(expect_choice(call, name, {"silu", "gelu", "gelu_tanh", "relu2", "swiglu_oai"}));
}

int check_fusions(Call& call, Problem& problem, bool stacks_by_default) {
  const Tensor &x = call.tensor("x"), &norm_weight = call.tensor("norm_weight");
  problem.prologue.norm_eps = expect_non_negative(call, "norm_eps");
  if (!is_float(x.type())) expect_none(norm_weight, x);
  expect_float(norm_weight);
  expect_shape(norm_weight, {problem.k}, "[K]");

  Epilogue& epilogue = problem.epilogue;
  epilogue.activation = expect_activation(call, "activation");
  const int layout = expect_choice(call, "gate_layout", {"interleaved", "stacked"});
  if (call.real("gate_limit")) epilogue.gate_limit = expect_non_negative(call, "gate_limit");
  if (!call.flag("gated")) {
    if (layout) call.label("gate_layout").must_be("None unless gated, got '", *call.text("gate_layout"), "'");
    if (const auto limit = call.real("gate_limit"))
      call.label("gate_limit").must_be("None unless gated, got ", *limit);
    if (epilogue.activation == Activation::swiglu_oai)
      call.label("gated").must_be("True with 'swiglu_oai', got False");
    return problem.n;
  }
  if (problem.n % 2 != 0)
    call.label("weight").must_be("of an even number of rows when gated, got ", problem.n);
  epilogue.gated = true;
  epilogue.is_stacked = layout ? layout == 2 : stacks_by_default;
  if (epilogue.activation == Activation::none) epilogue.activation = Activation::silu;
  return problem.n / 2;
}

void set_fusions(Call& call, Problem& problem) {
  problem.epilogue.bias = float_rows(call.tensor("bias"));
  if (Tensor& norm_weight = call.tensor("norm_weight"))
    problem.prologue.norm_weight = aligned_floats(norm_weight);
  if (Tensor& residual = call.tensor("residual")) {
    // Rows are read in vectors, so those that end within one need padding.
    if (residual.size(-1) * residual.element_bytes() % kVectorBytes != 0) residual = residual.aligned_copy();
    problem.epilogue.residual_row_stride = flat_rows(residual, kVectorBytes).stride[0];
    problem.epilogue.residual = floats(residual);
  }
}

}  // namespace decodeops::gemv
