// Schemas of the attention family.
#include "attention/ops.h"

#include "binding/registry.h"

namespace decodeops::attention {

using namespace binding;

STABLE_TORCH_LIBRARY_FRAGMENT(DECODEOPS_NAMESPACE, m) {
  const std::string common_options =
      "bool lse_base2=False, Tensor? q_indptr=None, SymInt max_q_len=1, Tensor? tree_mask=None, ";
  const std::string options = common_options +
                              "Tensor? k_scale=None, Tensor? v_scale=None, Tensor? q_scale=None, int? "
                              "window=None, float? soft_cap=None, "
                              "Tensor? sinks=None, Tensor? alibi_slopes=None, bool batch_invariant=False";
  const std::string destinations = "Tensor(a!) out, Tensor(b!)? lse";

  define_with_out_form<flash_decode_op>(
      m,
      "flash_decode(Tensor q, Tensor k, Tensor v, Tensor? seq_lens=None, float? sm_scale=None, *, "
      "Tensor? seq_starts=None, " +
          options + ") -> (Tensor, Tensor)",
      destinations);
  define_with_out_form<gqa_paged_decode_op>(
      m,
      "gqa_paged_decode(Tensor q, Tensor k_cache, Tensor v_cache, Tensor? kv_indptr, Tensor kv_indices, "
      "float? sm_scale=None, *, Tensor? seq_lens=None, " +
          options + ") -> (Tensor, Tensor)",
      destinations);
  define_with_out_form<mla_paged_decode_op>(
      m,
      "mla_paged_decode(Tensor q, Tensor q_rope, Tensor latent_cache, Tensor rope_cache, Tensor? kv_indptr, "
      "Tensor kv_indices, float sm_scale, *, Tensor? seq_lens=None, " +
          common_options +
          "Tensor? q_scale=None, Tensor? kv_scale=None, bool batch_invariant=False) -> (Tensor, Tensor)",
      destinations);
  define_with_out_form<merge_state_op>(
      m,
      "merge_state(Tensor v_a, Tensor s_a, Tensor v_b, Tensor s_b, *, bool lse_base2=False, "
      "bool lse_head_major=False) -> (Tensor, Tensor)",
      destinations)
      .allow_alias("out", "v_a")
      .allow_alias("out", "v_b")
      .allow_alias("lse", "s_a")
      .allow_alias("lse", "s_b");
  define<merge_states_op>(m, "merge_states(Tensor v, Tensor s, *, bool lse_base2=False) -> (Tensor, Tensor)");
  define<append_kv_op>(
      m,
      "append_kv(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, Tensor slots, *, "
      "Tensor? k_scale=None, Tensor? v_scale=None) -> ()")
      .allow_alias("k_cache", "v_cache");
}

}  // namespace decodeops::attention
