#include "layers/kernel.cuh"

namespace decodeops::layers {

template bool launch_step<bfloat16>(const Step&, const Gpu&);

}  // namespace decodeops::layers
