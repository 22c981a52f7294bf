"""A whole decode step of an engine's Llama, Mistral, Qwen2, Qwen3 or Qwen3-MoE, on the engine's tensors.

Both engines name these models' modules alike. The step runs in the place of their forward pass, outside of
any compiled code, so each CUDA graph captures the kernels that suit its own batch size.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules import module as torch_modules

import decodeops
from decodeops.integrations._fallback import first_used, log_fallback
from decodeops.integrations._rows import Cache, Rows
from decodeops.linear import expert_layer
from decodeops.models.persistent import MOST_KEYS_WITH_DRAFTS, MOST_TOKENS, MOST_TOKENS_WITH_FEW_EXPERTS

WHOLE_STEPS = "whole decode steps"
_MODELS = tuple(f"{name}ForCausalLM" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe"))
# vLLM 0.36 runs these on transformers' own modules, into which it puts its layers.
_BORROWED_MODELS = ("LlamaModel", "Qwen2Model")
_BORROWED_ROTATIONS = ("default", "llama3", "yarn", "linear")
# These differ only in their tables.
_ROTATIONS = tuple(
    f"{kind}RotaryEmbedding" for kind in ("", "Llama3", "YaRNScaling", "LinearScaling", "DynamicNTKScaling")
)


class UnsupportedStep(Exception):
    """Says what keeps a model on the engine's own forward pass."""


def refuse(features: dict[str, object]) -> None:
    if feature := first_used(features):
        raise UnsupportedStep(f"{feature} is not supported")


def architecture(model: Any) -> str:
    """One class of vLLM's stands for all the models that it runs on transformers' modules."""
    name = type(model).__name__
    return model.config.architectures[0] if name.startswith("Transformers") else name


class Batch(NamedTuple):
    """Tokens that are all decoded or verified, and their places in the caches."""

    positions: Tensor
    slots: Tensor
    rows: Rows
    caches: Sequence[Cache]
    window: int | None = None


class _Block:
    """The modules of a decoder layer."""

    def __init__(self, layer: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        is_fused = hasattr(attention, "qkv_proj") and (
            hasattr(mlp, "gate_up_proj") or hasattr(mlp, "experts")
        )
        refuse({"a layer whose projections are apart": not is_fused})
        self.attention = attention.attn
        self.norms = [layer.input_layernorm, layer.post_attention_layernorm]
        self.head_norms = [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else []
        self.qkv, self.out = attention.qkv_proj, attention.o_proj
        self.router: Any = None
        self.experts: Any = None
        if hasattr(mlp, "experts"):
            self.router, self.experts = mlp.gate, getattr(mlp.experts, "routed_experts", mlp.experts)
        self.mlp = [mlp.gate_up_proj, mlp.down_proj] if self.router is None else [self.router, self.experts]
        self.products = [self.qkv, self.out, *self.mlp]

        known = {*self.products, *self.norms, *self.head_norms, self.attention}
        others = (name for name, each in layer.named_modules() if each not in known and _has_weights(each))
        other = next(others, None)
        refuse(
            {
                f"a layer with {other or 'further weights'}": other is not None,
                "a layer whose weights are the engine's": not all(
                    hasattr(each, "decodeops") for each in self.products
                ),
                "a scale on the queries": getattr(attention, "do_llama_4_scaling", False),
            }
        )

    def operands(self) -> list[Any]:
        """In the order of `decoder_layers`, with None for one that it cannot take."""
        linear = [each.decodeops.operands(each) for each in self.products if each is not self.experts]
        return linear if self.experts is None else linear + self.experts.decodeops.operands(self.experts)


def _has_weights(module: Any) -> bool:
    return next(module.parameters(recurse=False), None) is not None


def _is_borrowed(model: Any) -> bool:
    inner = type(getattr(model, "model", None))
    return (
        type(model).__name__ == "TransformersForCausalLM"
        and inner.__module__.startswith("transformers.")
        and inner.__name__ in _BORROWED_MODELS
        and getattr(model, "pre_head", None) is None
    )


def _rotation(backbone: Any, is_borrowed: bool) -> Any:
    """The RoPE module that all layers share."""
    if is_borrowed:
        kind = backbone.rotary_emb.rope_type
        refuse({f"{kind} RoPE": kind not in _BORROWED_ROTATIONS})
        return backbone.rotary_emb
    first, *others = (layer.self_attn.rotary_emb for layer in backbone.layers)
    refuse(
        {
            type(first).__name__: type(first).__name__ not in _ROTATIONS,
            "an interleaved RoPE": not getattr(first, "is_neox_style", True),
            "a RoPE for each layer": any(each is not first for each in others),
        }
    )
    return first


def _multiply(layer: Any, x: Tensor, **fusions: Any) -> Tensor:
    return layer.decodeops.multiply(layer, x, layer.bias, **fusions)


class Step:
    """The layers and the final norm of an engine's model, or UnsupportedStep.

    Attributes:
        tokens: The largest batch that it takes.
        fused_tokens: The largest that goes to `decoder_layers`.
    """

    def __init__(self, model: Any, engine: str, max_length: int) -> None:
        kind, is_borrowed = type(model), _is_borrowed(model)
        is_known = (is_borrowed or kind.__name__ in _MODELS) and kind.__module__.startswith(f"{engine}.")
        refuse({architecture(model): not is_known})
        self.backbone, self.max_length = model.model, max_length
        self.modules = list(self.backbone.modules())
        self.blocks = [_Block(layer) for layer in self.backbone.layers]
        self.norm, self.rotation = self.backbone.norm, _rotation(self.backbone, is_borrowed)
        self.eps = self.norm.variance_epsilon
        norms = [self.norm, *(norm for block in self.blocks for norm in block.norms + block.head_norms)]
        refuse(
            {
                "a norm of another kind": not all(map(self._is_plain, norms)),
                f"the activation {model.config.hidden_act}": model.config.hidden_act != "silu",
            }
        )
        has_experts = {block.experts is not None for block in self.blocks}
        self.top_k: Any = model.config.num_experts_per_tok if any(has_experts) else None
        self.renormalize = any(has_experts) and bool(model.config.norm_topk_prob)
        large = (each for block in self.blocks for each in block.products if each is not block.router)
        self.tokens = min(each.decodeops.tokens for each in large)

        try:
            operands = [each for block in self.blocks for each in block.operands()]
        except ValueError as reason:
            raise UnsupportedStep(str(reason)) from None
        sizes = {each.group_size for each in operands if each is not None} - {None}
        self.group_size, self.fused_tokens = min(sizes, default=None), MOST_TOKENS
        if len(sizes) > 1 or len(has_experts) > 1 or any(each is None for each in operands):
            self.fused_tokens = 0
        elif self.top_k:  # Each token reads its experts anew, which loses where tokens often share them
            unshared = model.config.num_experts // (2 * self.top_k)
            self.fused_tokens = min(MOST_TOKENS, max(MOST_TOKENS_WITH_FEW_EXPERTS, unshared))

    def _is_plain(self, norm: Any) -> bool:
        return (
            type(norm).__name__ in ("RMSNorm", "TPAwareRMSNorm")
            and norm.variance_size_override is None
            and norm.variance_epsilon == self.eps
            and norm.weight.dtype == self.norm.weight.dtype
            and norm.weight.dtype in (torch.float16, torch.bfloat16)
        )

    def takes(self, tokens: int) -> bool:
        if not 0 < tokens <= self.tokens:
            return False
        has_hooks = torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks
        if has_hooks or any(each._forward_hooks or each._forward_pre_hooks for each in self.modules):
            log_fallback(WHOLE_STEPS, "a hook on a layer is not supported")
            return False
        return True

    @torch.no_grad()
    def run(self, token_ids: Tensor | None, embeddings: Tensor | None, batch: Batch) -> Tensor:
        """What the engine's model hands to its output head."""
        x = self.backbone.embed_tokens(token_ids) if embeddings is None else embeddings.clone()
        rereads_much = batch.rows.max_q_len > 1 and len(x) * self.max_length > MOST_KEYS_WITH_DRAFTS
        if len(x) <= self.fused_tokens and not rereads_much:
            self._run_together(x, batch)
        else:
            for block, cache in zip(self.blocks, batch.caches, strict=True):
                x = self._mlp(block, self._attention(block, x, cache, batch))
        return decodeops.rmsnorm(x, self.norm.weight, self.eps)

    def _run_together(self, x: Tensor, batch: Batch) -> None:
        operands = (each for block in self.blocks for each in block.operands())
        weights, scales, zeros, alphas, _, biases = zip(*operands, strict=True)
        decodeops.decoder_layers(
            x,
            [cache.k for cache in batch.caches],
            [cache.v for cache in batch.caches],
            [norm.weight for block in self.blocks for norm in block.norms],
            weights,
            scales,
            zeros,
            alphas,
            biases,
            [norm.weight for block in self.blocks for norm in block.head_norms],
            [scale for cache in batch.caches for scale in (cache.k_scale, cache.v_scale)],
            self.rotation.cos_sin_cache,
            batch.positions,
            batch.slots,
            None,
            batch.rows.table,
            batch.rows.seq_lens,
            q_indptr=batch.rows.q_indptr,
            group_size=self.group_size,
            norm_eps=self.eps,
            window=batch.window,
            top_k=self.top_k,
            renormalize=self.renormalize,
        )

    def _attention(self, block: _Block, x: Tensor, cache: Cache, batch: Batch) -> Tensor:
        (kv_heads, head_size), rows = cache.k.shape[2:], batch.rows
        qkv = _multiply(block.qkv, x, norm_weight=block.norms[0].weight, norm_eps=self.eps)
        q, k, v = qkv.unflatten(1, (-1, head_size)).tensor_split([-2 * kv_heads, -kv_heads], dim=1)
        q_norm, k_norm = [norm.weight for norm in block.head_norms] or (None, None)
        scales: dict[str, Any] = {"k_scale": cache.k_scale, "v_scale": cache.v_scale}
        places = self.rotation.cos_sin_cache, batch.positions, batch.slots
        decodeops.rope_append_kv(
            q, cache.k, cache.v, k, v, *places, q_norm=q_norm, k_norm=k_norm, norm_eps=self.eps, **scales
        )
        attended = q.new_empty(q.shape)
        decodeops.gqa_paged_decode_out(
            attended,
            None,
            q,
            cache.k,
            cache.v,
            None,
            rows.table,
            seq_lens=rows.seq_lens,
            q_indptr=rows.q_indptr,
            max_q_len=rows.max_q_len,
            window=batch.window,
            **scales,
        )
        return _multiply(block.out, attended.flatten(1), residual=x)

    def _mlp(self, block: _Block, x: Tensor) -> Tensor:
        gain = block.norms[1].weight
        if block.experts is None:
            gate_up, down = block.mlp
            inner = _multiply(
                gate_up, x, norm_weight=gain, norm_eps=self.eps, gated=True, gate_layout="stacked"
            )
            return _multiply(down, inner, residual=x)
        normed, ours = decodeops.rmsnorm(x, gain, self.eps), block.experts.decodeops
        logits = _multiply(block.router, normed, out_dtype=torch.float32)
        weights, ids = decodeops.moe_route(logits, self.top_k, renormalize=self.renormalize)
        gate_up, down = ours.operands(block.experts)
        return expert_layer(normed, gate_up, down, weights, ids, residual=x, **ours.options)
