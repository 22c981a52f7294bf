#include "attention/few_rows/mainloop.cuh"

template void decodeops::attention::launch_few_rows<decodeops::e4m3>(DecodeCall&, const Gpu&);
