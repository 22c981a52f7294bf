#include "attention/decode_launch.cuh"

namespace decodeops::attention {

template void launch_decode<e5m2>(DecodeCall&, const Gpu&);

}  // namespace decodeops::attention
