#include "attention/many_rows/paged.cuh"

namespace decodeops::attention {

template void launch_many_rows<e5m2>(DecodeCall&, const Gpu&);

}  // namespace decodeops::attention
