#include "binding/logits.h"

#include <cmath>

namespace decodeops::binding {

float expect_sm_scale(const Call& call, int head_size) {
  const double given = call.real("sm_scale").value_or(1 / std::sqrt(head_size));
  const auto scale = static_cast<float>(given);
  if (!std::isfinite(scale)) call.label("sm_scale").must_be("finite in float32, got ", given);
  return scale;
}

float expect_soft_cap(const Call& call) {
  const std::optional<double> given = call.real("soft_cap");
  if (!given) return 0;
  const auto cap = static_cast<float>(*given);
  if (cap < 0 || !std::isnormal(cap) || *given > 1e30) {
    call.label("soft_cap").must_be("positive in float32 and at most 1e30, got ", *given);
  }
  return cap;
}

}  // namespace decodeops::binding
