#include "attention/decode_launch.cuh"

namespace decodeops::attention {

template void launch_decode<e4m3>(DecodeCall&, const Gpu&);

}  // namespace decodeops::attention
