#include "attention/many_rows/paged.cuh"

template void decodeops::attention::launch_many_rows<decodeops::e5m2>(DecodeCall&, const Gpu&);
