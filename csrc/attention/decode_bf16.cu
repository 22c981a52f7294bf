#include "attention/decode_launch.cuh"

namespace decodeops::attention {

template void launch_decode<bfloat16>(DecodeCall&, const Gpu&);

}  // namespace decodeops::attention
