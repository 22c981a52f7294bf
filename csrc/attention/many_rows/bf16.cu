#include "attention/many_rows/paged.cuh"

template void decodeops::attention::launch_many_rows<decodeops::bfloat16>(DecodeCall&, const Gpu&);
