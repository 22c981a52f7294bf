// Argument checks. Each throws "<op>: <argument> must be <expected>, got <actual>", and lets None pass.
// A `layout` names the dimensions for the message, as in "[tokens, heads]".
#pragma once

#include <initializer_list>
#include <limits>

#include "binding/call.h"

namespace decodeops::binding {

constexpr int kMaxInt = std::numeric_limits<int>::max();

constexpr bool is_float(Type type) { return type == Type::f16 || type == Type::bf16 || type == Type::f32; }

void expect_device_of(const Tensor& tensor, const Tensor& model);

void expect_type(const Tensor& tensor, std::initializer_list<Type> types);
void expect_float(const Tensor& tensor);
void expect_indices(const Tensor& tensor);
void expect_random_bits(const Tensor& tensor);  // Seeds and offsets, which may also be unsigned
void expect_type_of(const Tensor& tensor, const Tensor& model);

// Checks an optional dtype argument, and returns it or the default.
Type expect_float_dtype(const Call& call, std::string_view name, Type otherwise);

// Checks a number that must be finite and not negative, and returns it as the float that kernels take.
float expect_non_negative(const Call& call, std::string_view name);

// Checks an integer argument, and returns it as the int that kernels take.
int expect_within(const Call& call, std::string_view name, int least, int most);

// Checks an optional string, and returns its place among the choices, counted from 1, or 0 for None.
int expect_choice(const Call& call, std::string_view name, std::initializer_list<std::string_view> choices);

void expect_rank(const Tensor& tensor, int rank, const char* layout);
void expect_shape(const Tensor& tensor, Dims shape, const char* layout);
void expect_shape_of(const Tensor& tensor, const Tensor& model);
void expect_one_element(const Tensor& tensor);

// Checks a count that follows from the tensor's shape, and returns it as the int that kernels take.
int expect_count(const Tensor& tensor, const char* what, int64_t count, int least, int most);

// For a tensor of any rank but 0. Returns the product of all its dimensions but the last.
int expect_rows(const Tensor& tensor, const char* layout);

// For caches and weights, which are too large to copy. A reference takes rows at any address, as the weights
// in a mapped file are.
void expect_aligned_rows(const Tensor& tensor, int bytes);
// The same for a tensor that needs its alignment, or does not, whichever device it is on.
void expect_aligned_rows(const Tensor& tensor, int bytes, bool needs_alignment);

}  // namespace decodeops::binding
