// Finds the format for a product.
#pragma once

#include "gemv/formats/bytes.cuh"
#include "gemv/formats/fp4.cuh"
#include "gemv/formats/int4.cuh"
#include "gemv/formats/mxfp4.cuh"
#include "gemv/formats/plain.cuh"

namespace decodeops::gemv {

template <class T>
struct Tag {
  using Type = T;
};

inline bool has_usual_scales(const Weights& weights, DType operand) {
  return weights.format == WeightFormat::int4 && weights.group_size == kTileInputs &&
         weights.scales.dtype == operand;
}

// Calls use(Tag<Format>()). An 8-bit operand must be one that choose_route() allows.
template <class Use>
void with_format(const Problem& problem, const Weights& weights, DType operand, Use use) {
  const auto with_16_bits = [&](auto tag) {
    using T = typename decltype(tag)::Type;
    if (weights.format == WeightFormat::plain) return use(Tag<Plain<T>>());
    if (weights.format == WeightFormat::fp4)
      return weights.group_size == Mxfp4<T>::kGroupSize ? use(Tag<Mxfp4<T>>()) : use(Tag<Fp4<T>>());
    if (weights.format == WeightFormat::int4) {
      if (has_short_groups(weights.group_size, problem.k))
        return use(Tag<Int4<T, Int4Layout::short_groups>>());
      const bool is_usual = has_usual_scales(weights, operand) && !weights.zeros.data;
      return is_usual ? use(Tag<Int4<T, Int4Layout::usual>>()) : use(Tag<Int4<T, Int4Layout::whole_tiles>>());
    }
    if (weights.dtype == DType::i8) return use(Tag<WidenedBytes<T, DType::i8>>());
    if (weights.dtype == DType::e5m2) return use(Tag<WidenedBytes<T, DType::e5m2>>());
    use(Tag<WidenedBytes<T, DType::e4m3>>());
  };
  if (operand == DType::f16) return with_16_bits(Tag<half>());
  if (operand == DType::bf16) return with_16_bits(Tag<bfloat16>());
  if (operand == DType::e4m3) return use(Tag<Bytes<e4m3>>());
  if (weights.format == WeightFormat::int4) return use(Tag<Int4AsInt8>());
  problem.block_scales.entries.data || problem.x_scales.stride[2] != 0 ? use(Tag<Bytes<int8_t>>())
                                                                       : use(Tag<Plain<int8_t>>());
}

// The same, with the formats that only the many-rows mainloop has.
template <class Use>
void with_any_format(const Problem& problem, const Weights& weights, DType operand, Use use) {
  if (!problem.is_chained && !(problem.x_is_in_order && has_usual_scales(weights, operand)))
    return with_format(problem, weights, operand, use);
  const auto with_16_bits = [&](auto tag) {
    using T = typename decltype(tag)::Type;
    if (!problem.is_chained)
      return weights.zeros.data ? use(Tag<Int4<T, Int4Layout::in_order_with_zeros>>())
                                : use(Tag<Int4<T, Int4Layout::in_order>>());
    if (weights.format == WeightFormat::fp4) return use(Tag<ChainedFp4<T>>());
    if (has_short_groups(weights.group_size, problem.k))
      return use(Tag<RoundedInt4<T, Int4Layout::short_groups>>());
    has_usual_scales(weights, operand) && !weights.zeros.data
        ? use(Tag<RoundedInt4<T, Int4Layout::in_order>>())
        : use(Tag<RoundedInt4<T, Int4Layout::whole_tiles>>());
  };
  operand == DType::f16 ? with_16_bits(Tag<half>()) : with_16_bits(Tag<bfloat16>());
}

// What planning needs to know of a format.
struct FormatFacts {
  int weight_bits, operand_bytes;
  Order order;
  Shuffle shuffle;
  Tiles tiles;
  bool is_chained, can_swap;
  ScaleKind scales;
  TileCost cost;
  float output_scale;
};

inline FormatFacts format_facts(const Problem& problem, const Weights& weights, DType operand) {
  FormatFacts facts = {};
  with_any_format(problem, weights, operand, [&](auto tag) {
    using Format = typename decltype(tag)::Type;
    facts = {Format::kWeightBits,
             sizeof(typename Format::Operand),
             Format::kOrder,
             Format::kShuffle,
             Format::kTiles,
             Format::kIsChained,
             std::is_same_v<Format, Bytes<e4m3>>,
             Format::Scales::kKind,
             Format::kCost,
             Format::kOutputScale};
  });
  return facts;
}

}  // namespace decodeops::gemv
