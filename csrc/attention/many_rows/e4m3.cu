#include "attention/many_rows/paged.cuh"

namespace decodeops::attention {

template void launch_many_rows<e4m3>(DecodeCall&, const Gpu&);

}  // namespace decodeops::attention
