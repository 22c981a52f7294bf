// The many-rows kernels of the experts.
#include "device/launch.cuh"

#include "gemv/many_rows/mainloop.cuh"

namespace decodeops::gemv {
namespace {

// moe_gemv refuses INT8 and e5m2, and arranges x for exact INT4.
template <class Format>
constexpr bool kIsForExperts = !std::is_same_v<typename Format::Operand, int8_t>;
template <class T, DType kType>
constexpr bool kIsForExperts<WidenedBytes<T, kType>> = kType == DType::e4m3;
template <class T, Int4Layout kLayout>
constexpr bool kIsForExperts<Int4<T, kLayout, true, true>> = false;

}  // namespace

void launch_experts(const MainloopCall& call, const Weights& weights, DType operand, const LaunchShape& shape,
                    const Gpu& gpu) {
  with_any_format(call, weights, operand, [&](auto tag) {
    using Format = typename decltype(tag)::Type;
    if constexpr (kIsForExperts<Format>) launch_many_rows<Format, true>(call, shape, gpu);
  });
}

}  // namespace decodeops::gemv
