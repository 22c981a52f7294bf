// Schemas and checks of the ops that prepare sparse latent attention.
#include "binding/latent_rows.h"
#include "binding/registry.h"
#include "binding/token_table.h"
#include "indexer/kernels.h"

namespace decodeops::indexer {
namespace {

using namespace binding;

// Returns the keys in a page.
int check_indexer_cache(const Tensor& cache) {
  expect_type(cache, {Type::u8});
  expect_rank(cache, 2, "[pages, page_size * 132]");
  if (cache.size(1) == 0 || cache.size(1) % (kPageSizeStep * kIndexerKeyBytes) != 0)
    cache.label().must_be("[pages, page_size * 132] for a page_size that is a multiple of 16, got ",
                          cache.shape());
  const int page_size =
      expect_count(cache, "keys per page", cache.size(1) / kIndexerKeyBytes, 1, kMaxTableLength);
  expect_count(cache, "slots", cache.size(0) * page_size, 0, kMaxInt);
  expect_aligned_rows(cache, kVectorBytes);
  return page_size;
}

void indexer_logits_op(Call& call) {
  const Tensor &logits = call.tensor("logits"), &weights = call.tensor("weights"),
               &cache = call.tensor("cache");
  Tensor& q = call.tensor("q");
  LogitsParams params;
  expect_type(logits, {Type::f32});
  params.table = check_token_table(call, check_indexer_cache(cache));
  expect_type(q, {Type::e4m3});
  expect_rank(q, 3, "[tokens, heads, 128]");
  params.heads = expect_count(q, "heads", q.size(1), 1, kMaxIndexerHeads);
  expect_shape(q, {params.table.tokens, params.heads, kCodeGroup}, "[tokens, heads, 128]");
  expect_type(weights, {Type::f32});
  expect_shape(weights, q.shape().without_last(), "[tokens, heads]");
  if (!call.runs_kernels() || logits.elements() == 0) return;

  params.logits = strided<float, 2>(logits);
  params.q = aligned_rows<2>(q, kVectorBytes);
  params.weights = strided<const float, 2>(weights);
  params.cache = strided<const char, 1>(cache);
  params.columns = static_cast<int>(logits.size(1));
  params.page_count = static_cast<int>(cache.size(0));
  indexer_logits(params, call.gpu());
}

void append_latent_op(Call& call) {
  const Tensor& cache = call.tensor("cache");
  Tensor &x = call.tensor("x"), &rope = call.tensor("rope"), &slots = call.tensor("slots");
  AppendParams params;
  char* const start = static_cast<char*>(cache.data());
  if (rope) {
    const bool is_packed = check_latent_rows(cache);
    params.size = PackedLatent::kSize, params.page_size = static_cast<int>(cache.size(1));
    params.values = params.scales = params.ropes = in_bytes(rows<2>(cache));
    params.scales.data = is_packed ? start + PackedLatent::kScalesAt : nullptr;
    params.ropes.data += is_packed ? PackedLatent::kRopeAt : 2 * PackedLatent::kSize;
  } else {
    params.size = kCodeGroup, params.page_size = check_indexer_cache(cache);
    params.values = {start, {cache.stride(0), kCodeGroup}};
    params.scales = {start + int64_t{params.page_size} * kCodeGroup, {cache.stride(0), sizeof(float)}};
  }
  expect_float(x);
  const char* layout = rope ? "[tokens, 512]" : "[tokens, 128] when rope is None";
  expect_rank(x, 2, layout);
  params.tokens = expect_count(x, "tokens", x.size(0), 0, kMaxInt);
  expect_shape(x, {params.tokens, params.size}, layout);
  expect_float(rope);
  expect_shape(rope, {params.tokens, PackedLatent::kRopeSize}, "[tokens, 64]");
  expect_indices(slots);
  expect_shape(slots, {params.tokens}, "[tokens]");
  if (!call.runs_kernels() || params.tokens == 0) return;

  params.x = aligned_rows<1>(x, kVectorBytes);
  params.rope = aligned_rows<1>(rope, kVectorBytes);
  params.slots = indices(slots);
  params.page_count = static_cast<int>(cache.size(0));
  params.power_of_two = call.flag("power_of_two");
  append_latent(params, call.gpu());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(DECODEOPS_NAMESPACE, m) {
  define<indexer_logits_op>(m,
                            "indexer_logits(Tensor(a!) logits, Tensor q, Tensor weights, Tensor cache, "
                            "Tensor block_table, Tensor seq_lens) -> ()");
  define<append_latent_op>(m,
                           "append_latent(Tensor(a!) cache, Tensor x, Tensor? rope, Tensor slots, *, "
                           "bool power_of_two=False) -> ()");
}

}  // namespace decodeops::indexer
