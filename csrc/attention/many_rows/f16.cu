#include "attention/many_rows/paged.cuh"

template void decodeops::attention::launch_many_rows<half>(DecodeCall&, const Gpu&);
