#include "attention/decode_launch.cuh"

namespace decodeops::attention {

template void launch_decode<float>(DecodeCall&, const Gpu&);

}  // namespace decodeops::attention
