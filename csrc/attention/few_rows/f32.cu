#include "attention/few_rows/launch.cuh"

namespace decodeops::attention {

template void launch_few_rows<float>(DecodeCall&, const Gpu&);

}  // namespace decodeops::attention
