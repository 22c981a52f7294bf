#include "binding/footprint.h"

#include <algorithm>
#include <array>

namespace decodeops::binding {
namespace {

using Axis = Footprint::Axis;

constexpr int kMostTrials = 1 << 22;
constexpr size_t kMostAxes = 128;  // Each at least doubles the elements, so one tensor has fewer than 64

// Decides whether steps along some axes can add up to a distance. It tries the longest stride first. In views
// made by slicing and transposing, the shorter ones then leave only a choice or two for it.
class Search {
 public:
  void add(Axis axis) {
    reach_ += axis.stride * axis.most;
    Axis* const end = axes_.data() + count_;
    Axis* place = std::find_if(axes_.data(), end, [&](Axis other) { return other.stride <= axis.stride; });
    if (place != end && place->stride == axis.stride) {
      place->most += axis.most;
    } else {
      std::move_backward(place, end, end + 1);
      *place = axis;
      ++count_;
    }
  }

  bool reaches(int64_t distance) {
    return distance >= 0 && distance <= reach_ && descend(0, distance, reach_);
  }

 private:
  // `reach` is that of the axes from `level` on, and is at least the distance.
  bool descend(size_t level, int64_t distance, int64_t reach) {
    if (distance == 0 || --trials_ < 0) return true;
    const auto [stride, most] = axes_[level];
    const int64_t rest = reach - stride * most;
    const int64_t fewest = distance > rest ? (distance - rest + stride - 1) / stride : 0;
    for (int64_t steps = std::min(most, distance / stride); steps >= fewest; --steps) {
      if (descend(level + 1, distance - steps * stride, rest)) return true;
    }
    return false;
  }

  std::array<Axis, kMostAxes> axes_;
  size_t count_ = 0;
  int64_t reach_ = 0;
  int trials_ = kMostTrials;
};

// Whether each stride clears the dimensions after it, as in a contiguous tensor and its slices.
bool is_nested(const Tensor& tensor) {
  int64_t reach = 0;
  for (int dim = tensor.rank() - 1; dim >= 0; --dim) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) <= reach) return false;
    reach += (tensor.size(dim) - 1) * tensor.stride(dim);
  }
  return true;
}

}  // namespace

// No op takes a dtype of Type::other, whose size is unknown.
Footprint::Footprint(const Tensor& tensor) : tensor_(&tensor) {
  if (tensor.elements() == 0 || tensor.type() == Type::other) return;
  begin_ = reinterpret_cast<int64_t>(tensor.data());
  end_ = begin_ + tensor.span_bytes();
}

// Innermost first, from the bytes of an element on. Dimensions that continue each other are joined.
const std::vector<Axis>& Footprint::axes() const {
  if (!axes_.empty()) return axes_;
  axes_.reserve(tensor_->rank() + 1);
  axes_.push_back({1, tensor_->element_bytes() - 1});
  for (int dim = tensor_->rank() - 1; dim >= 0; --dim) {
    const int64_t size = tensor_->size(dim), stride = tensor_->stride(dim) * tensor_->element_bytes();
    Axis& inner = axes_.back();
    if (stride == inner.stride * (inner.most + 1)) {
      inner.most = (inner.most + 1) * size - 1;
    } else if (size > 1) {
      axes_.push_back({stride, size - 1});
    }
  }
  return axes_;
}

// A shared byte lies some steps after this one's first byte, and some steps before the other's last.
bool Footprint::shares_a_byte_with(const Footprint& other) const {
  Search search;
  for (const Footprint* each : {this, &other}) {
    for (const Axis& axis : each->axes()) {
      if (axis.stride > 0) search.add(axis);
    }
  }
  return search.reaches(other.end_ - 1 - begin_);
}

// Two indices of one byte differ first along some axis: by at least a step forwards there, and by up to
// `most` steps either way along each later one.
bool Footprint::overlaps_itself() const {
  if (begin_ == end_ || is_nested(*tensor_)) return false;
  const std::vector<Axis>& all = axes();
  if (std::any_of(all.begin(), all.end(), [](Axis axis) { return axis.stride == 0; })) return true;
  for (auto first = all.begin(); first != all.end(); ++first) {
    if (first->most == 0) continue;
    Search search;
    search.add({first->stride, first->most - 1});
    int64_t distance = -first->stride;
    for (auto later = first + 1; later != all.end(); ++later) {
      search.add({later->stride, 2 * later->most});
      distance += later->stride * later->most;
    }
    if (search.reaches(distance)) return true;
  }
  return false;
}

bool Footprint::coincides_with(const Footprint& other) const {
  return begin_ == other.begin_ && end_ == other.end_ && (begin_ == end_ || axes() == other.axes());
}

}  // namespace decodeops::binding
