// Checks of append_kv.
#include "attention/kernels.h"
#include "attention/ops.h"

namespace decodeops::attention {

using namespace binding;

void append_kv_op(Call& call) {
  check_cache_write(call);
  // Keys that are their own values need only one cache.
  const auto are_same = [&](const char* a, const char* b) {
    return call.tensor(a).is_same_view_as(call.tensor(b));
  };
  const bool has_one_cache =
      call.tensor("k_cache").elements() > 0 && call.tensor("k_cache").data() == call.tensor("v_cache").data();
  if (has_one_cache && !(are_same("k", "v") && are_same("k_scale", "v_scale"))) {
    call.label("v_cache").must_be(
        "apart from k_cache unless v is k and v_scale is k_scale, got the same memory");
  }
  if (!call.runs_kernels()) return;

  const CacheWrite write = cache_write(call);
  if (write.tokens > 0 && write.page_count > 0) append_kv(write, call.gpu());
}

}  // namespace decodeops::attention
