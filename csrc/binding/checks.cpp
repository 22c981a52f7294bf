#include "binding/checks.h"

#include <algorithm>
#include <sstream>

namespace decodeops::binding {

void expect_device_of(const Tensor& tensor, const Tensor& model) {
  if (tensor && tensor.device() != model.device()) {
    tensor.label().must_be("on ", model.device(), " as ", model.label(), " is, got ", tensor.device());
  }
}

void expect_type(const Tensor& tensor, std::initializer_list<Type> types) {
  if (!tensor || std::find(types.begin(), types.end(), tensor.type()) != types.end()) return;
  std::ostringstream choices;
  for (const Type* type = types.begin(); type != types.end(); ++type) {
    choices << (type == types.begin() ? "" : type + 1 == types.end() ? " or " : ", ") << *type;
  }
  tensor.label().must_be(choices.str(), ", got ", tensor.type());
}

void expect_float(const Tensor& tensor) { expect_type(tensor, {Type::f16, Type::bf16, Type::f32}); }

void expect_indices(const Tensor& tensor) { expect_type(tensor, {Type::i32, Type::i64}); }

void expect_random_bits(const Tensor& tensor) { expect_type(tensor, {Type::i32, Type::i64, Type::u64}); }

void expect_type_of(const Tensor& tensor, const Tensor& model) {
  if (tensor && tensor.type() != model.type()) {
    tensor.label().must_be(model.type(), " as ", model.label(), " is, got ", tensor.type());
  }
}

Type expect_float_dtype(const Call& call, std::string_view name, Type otherwise) {
  const Type type = call.dtype(name).value_or(otherwise);
  if (!is_float(type)) call.label(name).must_be("float16, bfloat16 or float32, got ", type);
  return type;
}

float expect_non_negative(const Call& call, std::string_view name) {
  const double value = *call.real(name);
  if (!(value >= 0 && value <= std::numeric_limits<float>::max())) {
    call.label(name).must_be("finite and not negative, got ", value);
  }
  return static_cast<float>(value);
}

int expect_within(const Call& call, std::string_view name, int least, int most) {
  const int64_t value = *call.integer(name);
  if (value < least || value > most) call.label(name).must_be("from ", least, " to ", most, ", got ", value);
  return static_cast<int>(value);
}

int expect_choice(const Call& call, std::string_view name, std::initializer_list<std::string_view> choices) {
  const std::optional<std::string>& given = call.text(name);
  if (!given) return 0;
  const auto found = std::find(choices.begin(), choices.end(), *given);
  if (found != choices.end()) return static_cast<int>(found - choices.begin()) + 1;
  std::string listed;
  for (const std::string_view choice : choices)
    listed += (listed.empty() ? "'" : ", '") + std::string(choice) + "'";
  call.label(name).must_be(listed, " or None, got '", *given, "'");
}

void expect_rank(const Tensor& tensor, int rank, const char* layout) {
  if (tensor && tensor.rank() != rank) tensor.label().must_be("of shape ", layout, ", got ", tensor.shape());
}

void expect_shape(const Tensor& tensor, Dims shape, const char* layout) {
  if (tensor && !tensor.shape().equals(shape)) {
    tensor.label().must_be("of shape ", layout, " = ", shape, ", got ", tensor.shape());
  }
}

void expect_shape_of(const Tensor& tensor, const Tensor& model) {
  if (tensor && !tensor.shape().equals(model.shape())) {
    tensor.label().must_be("of shape ", model.shape(), " as ", model.label(), " is, got ", tensor.shape());
  }
}

void expect_one_element(const Tensor& tensor) {
  if (tensor.rank() > 0) expect_shape(tensor, {1}, "[] or [1]");
}

int expect_count(const Tensor& tensor, const char* what, int64_t count, int least, int most) {
  if (count < least || count > most) {
    tensor.label().must_be("of a shape with ", least, " to ", most, " ", what, ", got ", tensor.shape());
  }
  return static_cast<int>(count);
}

int expect_rows(const Tensor& tensor, const char* layout) {
  if (tensor.rank() == 0) tensor.label().must_be("of shape ", layout, ", got ", tensor.shape());
  return expect_count(tensor, "rows", tensor.shape().without_last().product(), 0, kMaxInt);
}

void expect_aligned_rows(const Tensor& tensor, int bytes) {
  expect_aligned_rows(tensor, bytes, backend::runs_kernels(tensor.device()));
}

void expect_aligned_rows(const Tensor& tensor, int bytes, bool needs_alignment) {
  if (tensor && !tensor.has_rows_aligned_to(needs_alignment ? bytes : 1)) {
    tensor.label().must_be("laid out with an innermost stride of 1 and rows aligned to ", bytes,
                           " bytes, got strides ", tensor.strides(), " from an address that is ",
                           reinterpret_cast<uintptr_t>(tensor.data()) % bytes, " bytes past alignment");
  }
}

}  // namespace decodeops::binding
