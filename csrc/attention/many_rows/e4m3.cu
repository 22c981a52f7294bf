#include "attention/many_rows/paged.cuh"

template void decodeops::attention::launch_many_rows<decodeops::e4m3>(DecodeCall&, const Gpu&);
