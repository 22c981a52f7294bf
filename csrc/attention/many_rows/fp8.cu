#include "attention/many_rows/paged.cuh"

namespace decodeops::attention {

template void launch_many_rows<half, uint8_t>(DecodeCall&, const Gpu&);

}  // namespace decodeops::attention
