#include "attention/many_rows/paged.cuh"

namespace decodeops::attention {

template void launch_many_rows<half>(DecodeCall&, const Gpu&);

}  // namespace decodeops::attention
