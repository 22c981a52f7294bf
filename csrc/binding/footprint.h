// Which bytes a tensor covers. Views of one buffer may interleave, as the q and k of a fused projection do,
// so comparing the first and last byte of each is not enough.
#pragma once

#include <cstdint>
#include <vector>

#include "binding/tensor.h"

namespace decodeops::binding {

// A question that takes too long to settle, which needs contrived strides, is answered with "overlaps".
class Footprint {
 public:
  explicit Footprint(const Tensor& tensor);

  const Tensor& tensor() const { return *tensor_; }

  bool overlaps(const Footprint& other) const {
    return begin_ < other.end_ && other.begin_ < end_ && shares_a_byte_with(other);
  }
  bool overlaps_itself() const;
  // Whether both have the same bytes in the same order, as a tensor and its flattened view do.
  bool coincides_with(const Footprint& other) const;

  // From 0 to `most` steps of `stride` bytes.
  struct Axis {
    int64_t stride, most;

    bool operator==(const Axis& other) const { return stride == other.stride && most == other.most; }
  };

 private:
  const std::vector<Axis>& axes() const;
  bool shares_a_byte_with(const Footprint& other) const;

  const Tensor* tensor_;
  int64_t begin_ = 0, end_ = 0;     // Both 0 if it covers nothing
  mutable std::vector<Axis> axes_;  // Made on demand, since most tensors lie far from each other
};

}  // namespace decodeops::binding
