#include "attention/few_rows/launch.cuh"

namespace decodeops::attention {

template void launch_few_rows<e5m2>(DecodeCall&, const Gpu&);

}  // namespace decodeops::attention
