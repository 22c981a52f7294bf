#include "attention/few_rows/mainloop.cuh"

template void decodeops::attention::launch_few_rows<decodeops::e5m2>(DecodeCall&, const Gpu&);
