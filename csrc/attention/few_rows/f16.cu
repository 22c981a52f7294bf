#include "attention/few_rows/launch.cuh"

namespace decodeops::attention {

template void launch_few_rows<half>(DecodeCall&, const Gpu&);

}  // namespace decodeops::attention
