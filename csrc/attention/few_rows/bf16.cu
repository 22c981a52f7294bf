#include "attention/few_rows/launch.cuh"

namespace decodeops::attention {

template void launch_few_rows<bfloat16>(DecodeCall&, const Gpu&);

}  // namespace decodeops::attention
