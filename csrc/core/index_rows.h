// A matrix of int32 or int64 with dense rows.
#pragma once

#include "core/views.h"

namespace decodeops {

struct IndexRows {
  Indices indices;
  int64_t stride = 0;
};

}  // namespace decodeops
