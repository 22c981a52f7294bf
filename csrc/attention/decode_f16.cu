#include "attention/decode_launch.cuh"

namespace decodeops::attention {

template void launch_decode<half>(DecodeCall&, const Gpu&);

}  // namespace decodeops::attention
