#include "attention/few_rows/mainloop.cuh"

template void decodeops::attention::launch_few_rows<decodeops::bfloat16>(DecodeCall&, const Gpu&);
