#include "layers/kernel.cuh"

namespace decodeops::layers {

template bool launch_step<half>(const Step&, const Gpu&);

}  // namespace decodeops::layers
