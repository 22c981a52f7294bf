// The shape of a kernel's launch.
#pragma once

#include <vector_types.h>

namespace decodeops {

struct LaunchShape {
  dim3 grid;
  int threads = 0;
  int shared_bytes = 0;
  int cluster_size = 1;  // Along y

  long long blocks() const { return 1LL * grid.x * grid.y * grid.z; }
};

}  // namespace decodeops
