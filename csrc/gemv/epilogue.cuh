// How sums become outputs: scales, bias, activation and gate, routing weight, residual, and the one rounding.
//
// The few-rows mainloop leaves its accumulators in shared memory, and uses Outputs. many_rows/outputs.cuh has
// the other's way out.
#pragma once

#include "gemv/activation.cuh"
#include "gemv/call.cuh"

namespace decodeops::gemv {

// What goes on a weight row's sums.
struct alignas(8) Affine {
  float scale, bias;

  __device__ float operator()(float sum) const { return fmaf(sum, scale, bias); }
};

// An Affine on its way from memory.
class PendingAffine {
 public:
  PendingAffine() = default;

  __device__ PendingAffine(const Call& call, int matrix, int row) {
    const Epilogue& epilogue = call.epilogue;
    alpha_ = {epilogue.alpha.row, call.matrix_row(row), matrix * epilogue.alpha.row_stride};
    bias_ = {epilogue.bias.row, call.matrix_row(row), matrix * epilogue.bias.row_stride};
    if (call.routing.input_scales.data) input_scale_ = element_at(call.routing.input_scales, matrix);
  }

  __device__ Affine get(const Call& call) const {
    return {alpha_.get(call.epilogue.alpha.row, 1) * input_scale_ * call.output_scale,
            bias_.get(call.epilogue.bias.row, 0)};
  }

 private:
  PendingFloat alpha_, bias_;
  float input_scale_ = 1;
};

template <int kCount>
__device__ inline void add_quad(float (&sums)[kCount], int first, float4 part) {
  sums[first] += part.x, sums[first + 1] += part.y, sums[first + 2] += part.z, sums[first + 3] += part.w;
}

// The usual kinds of outputs have code without branches, which would take most of an epilogue's time.
enum class OutputKind { plain, silu_gate, any };

// Calls use(std::integral_constant<OutputKind, kind>()).
template <class Use>
__device__ inline void with_output_kind(const Call& call, Use use) {
  if (!call.has(kUsualOutputs)) return use(std::integral_constant<OutputKind, OutputKind::any>());
  call.gate_shift ? use(std::integral_constant<OutputKind, OutputKind::silu_gate>())
                  : use(std::integral_constant<OutputKind, OutputKind::plain>());
}

template <OutputKind kKind>
__device__ inline bool is_gated(const Call& call) {
  return kKind == OutputKind::any ? call.gate_shift : kKind == OutputKind::silu_gate;
}

// Where there are gates, each comes before its up, and the results take the first half.
template <OutputKind kKind, int kCount>
__device__ inline void activate_rows(const Call& call, float (&values)[kCount]) {
  constexpr int kPairs = kCount / 2;
  if constexpr (kKind == OutputKind::silu_gate) {
    for (int i = 0; i < kPairs; ++i) values[i] = __fmul_rn(silu(values[2 * i]), values[2 * i + 1]);
  }
  if (kKind != OutputKind::any || !call.has(kActivation)) return;
  const Epilogue& epilogue = call.epilogue;
  const float limit = epilogue.gate_limit;
  float even[kPairs], odd[kPairs];
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    even[i] = values[2 * i] > limit ? limit : values[2 * i];
    odd[i] = fabsf(values[2 * i + 1]) > limit ? copysignf(limit, values[2 * i + 1]) : values[2 * i + 1];
  }
  activate(epilogue.activation, even);
  if (call.gate_shift) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) values[i] = __fmul_rn(even[i], up_factor(epilogue.activation, odd[i]));
  } else {
    activate(epilogue.activation, odd);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) values[2 * i] = even[i], values[2 * i + 1] = odd[i];
  }
}

// The outputs of kCount weight rows from `first_row` on, of which so many are `live`, for any row of x.
template <int kCount, OutputKind kKind>
class Outputs {
  static constexpr bool kIsUsual = kKind != OutputKind::any;
  static constexpr int kPairs = kCount / 2,
                       kUsualPairs = kKind == OutputKind::silu_gate ? kPairs / 2 : kPairs;

 public:
  template <class Word, int kWords>
  struct alignas(kWords < 4 ? 4 * kWords : 16) Vector {
    Word word[kWords];
  };
  using Residual = Vector<uint32_t, kUsualPairs>;

  Outputs() = default;

  __device__ Outputs(const Call& call, int matrix, int first_row, int live)
      : first_(first_row >> call.gate_shift),
        live_(min(live, kCount) >> call.gate_shift),
        out_(static_cast<char*>(call.epilogue.out.data) + ((matrix * call.epilogue.out.stride[0] + first_)
                                                           << (!kIsUsual && call.has(kFp32Out) ? 2 : 1))) {}

  // Starts to load what write() would otherwise wait for. Adding -0 changes nothing.
  __device__ Residual fetch_residual(const Call& call, uint32_t out_row) const {
    Residual residual;
    for (uint32_t& pair : residual.word) pair = 0x80008000;
    if (kIsUsual && call.has(kResidual))
      residual = at<Residual>(static_cast<const uint16_t*>(call.epilogue.residual.data) +
                              residual_index(call, out_row));
    return residual;
  }

  __device__ void write(const Call& call, uint32_t out_row, float (&values)[kCount],
                        const Residual& residual) const {
    char* to = out_ + uint64_t{out_row} * uint32_t(call.out_row_bytes);
    activate_rows<kKind>(call, values);
    if constexpr (kIsUsual) {
      at<Residual>(to) =
          call.has(kFp16Out) ? round<half>(values, residual) : round<bfloat16>(values, residual);
    } else {
      write_any(call, out_row, to, values);
    }
  }

 private:
  __device__ int64_t residual_index(const Call& call, uint32_t out_row) const {
    return out_row * call.epilogue.residual_row_stride + first_;
  }

  template <class T>
  __device__ static Residual round(const float (&values)[kCount], Residual pairs) {
#pragma unroll
    for (int i = 0; i < kUsualPairs; ++i) {
      const float2 addend = unpack<T>(pairs.word[i]);
      pairs.word[i] = pack<T>(__fadd_rn(values[2 * i], addend.x), __fadd_rn(values[2 * i + 1], addend.y));
    }
    return pairs;
  }

  template <class Word, int kWords>
  __device__ static void store(const Call& call, char* to, const Word (&words)[kWords]) {
    const auto store_as = [&](auto vector) {
      memcpy(&vector, words, sizeof(vector));
      at<decltype(vector)>(to) = vector;
    };
    call.gate_shift ? store_as(Vector<Word, kWords / 2>()) : store_as(Vector<Word, kWords>());
  }

  __device__ void write_any(const Call& call, uint32_t out_row, char* to, float (&values)[kCount]) const {
    const DType dtype = call.epilogue.out.dtype;
    const int live = pinned(live_);  // Or all of this would be prepared for, outside the caller's loop
    if (call.has(kResidual)) {
      const Floats residual = {call.epilogue.residual.data, 1, dtype};
      const int64_t first = residual_index(call, out_row);
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        values[i] = __fadd_rn(values[i], PendingFloat(residual, first + min(i, live - 1)).get(residual, 0));
    }
    uint32_t pairs[kPairs];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) pairs[i] = pack(values[2 * i], values[2 * i + 1], dtype);
    if (call.has(kWholeVectors)) return call.has(kFp32Out) ? store(call, to, values) : store(call, to, pairs);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < live && call.has(kFp32Out)) at<float>(to + 4 * i) = values[i];
      if (i < live && !call.has(kFp32Out)) at<uint16_t>(to + 2 * i) = pairs[i / 2] >> i % 2 * 16;
    }
  }

  int first_, live_;
  char* out_;
};

}  // namespace decodeops::gemv
