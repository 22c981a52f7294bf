// Checks of append_kv.
#include "attention/kernels.h"
#include "attention/ops.h"

namespace decodeops::attention {

using namespace binding;

void append_kv_op(Call& call) {
  check_cache_write(call);
  if (!call.runs_kernels()) return call.run_reference();

  const CacheWrite write = cache_write(call);
  if (write.tokens > 0 && write.page_count > 0) append_kv(write, call.gpu());
}

}  // namespace decodeops::attention
