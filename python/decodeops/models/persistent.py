"""Runs blocks through `decoder_layers`, where that is faster than their separate kernels."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

import decodeops
from decodeops.linear import ExpertWeights, Fp4Linear, Fp8Linear, Int4Linear
from decodeops.models.cache import Placement
from decodeops.models.projections import FloatLinear
from decodeops.reference.fusions import GateLayout

if TYPE_CHECKING:
    from decodeops.models.decoder import DecoderBlock

# From an H200. Beyond these the separate kernels are faster.
MOST_TOKENS = 8
MOST_TOKENS_WITH_FEW_EXPERTS = 4  # Where tokens often choose the same expert, which the op reads for each
MOST_KEYS_WITH_DRAFTS = 32768  # Each token reads its request's keys anew, of which the cache has so many


class _Options(NamedTuple):
    """What the blocks of one call share."""

    window: int | None
    group_size: int | None
    gate_layout: GateLayout
    top_k: int | None
    renormalize: bool


def run_blocks(blocks: Sequence[DecoderBlock], x: Tensor, at: Placement) -> Tensor:
    """It may overwrite x."""
    for options, run in groupby(blocks, lambda block: _options(block, len(at.slots), at)):
        if options is None:
            for block in run:
                x = block.step(x, at)
        else:
            _run_together(list(run), x, at, options)
    return x


def _operands(layer: nn.Module) -> ExpertWeights | None:
    if isinstance(layer, FloatLinear):
        return ExpertWeights(layer.weight, bias=layer.bias)
    if isinstance(layer, Fp8Linear):
        scales, alpha = (layer.scales, None) if layer.packed.has_blocks else (None, layer.scales)
        return ExpertWeights(layer.codes, scales, alpha=alpha, bias=layer.bias)
    if isinstance(layer, Fp4Linear):
        return ExpertWeights(layer.codes, layer.scales, alpha=layer.alpha, bias=layer.bias)
    if isinstance(layer, Int4Linear) and layer.x_perm is None:
        return ExpertWeights(
            layer.codes, layer.scales, layer.zeros, group_size=layer.group_size, bias=layer.bias
        )
    return None


def _is_mxfp4(weights: ExpertWeights) -> bool:
    return weights.weight_scales is not None and weights.weight_scales.dtype == torch.uint8


def _products(block: DecoderBlock) -> list[ExpertWeights]:
    """None at all if the op cannot take one of them."""
    if block.config.mixture_of(block.index):
        mlp = [_operands(block.experts.router), block.experts.gate_up.weights(), block.experts.down.weights()]
    else:
        mlp = [_operands(block.gate_up), _operands(block.down)]
    products = [_operands(block.qkv), _operands(block.out), *mlp]
    found = [each for each in products if each is not None and not _is_mxfp4(each)]
    return found if len(found) == len(products) else []


def _options(block: DecoderBlock, tokens: int, at: Placement) -> _Options | None:
    """None for a block that is to take its separate kernels."""
    mixture = block.config.mixture_of(block.index)
    shares_experts = mixture and 2 * tokens * mixture.top_k > mixture.experts
    if block.batch_invariant or tokens > (MOST_TOKENS_WITH_FEW_EXPERTS if shares_experts else MOST_TOKENS):
        return None
    if (at.width > 1 and tokens * block.max_length > MOST_KEYS_WITH_DRAFTS) or not (
        products := _products(block)
    ):
        return None
    # A group that is longer than a row is the whole row.
    sizes = [(each.group_size, 8 * each.weight.shape[-1]) for each in products if each.group_size]
    group_size = max((size for size, _ in sizes), default=0)
    if any(min(size, inputs) != min(group_size, inputs) for size, inputs in sizes):
        return None
    if mixture:
        return _Options(block.window, group_size or None, "stacked", mixture.top_k, mixture.renormalize)
    gate_layout: GateLayout = "stacked" if isinstance(block.gate_up, Fp8Linear) else "interleaved"
    return _Options(block.window, group_size or None, gate_layout, None, False)


def _run_together(blocks: list[DecoderBlock], x: Tensor, at: Placement, options: _Options) -> None:
    """A dense cache is a paged one whose pages are its rows."""
    products, first = [each for block in blocks for each in _products(block)], blocks[0]
    decodeops.decoder_layers(
        x,
        k_caches=[block.k_cache for block in blocks],
        v_caches=[block.v_cache for block in blocks],
        norms=[norm for block in blocks for norm in (block.attention_norm, block.mlp_norm)],
        weights=[each.weight for each in products],
        scales=[each.weight_scales for each in products],
        zeros=[each.zeros for each in products],
        alphas=[each.alpha for each in products],
        biases=[each.bias for each in products],
        head_norms=[norm for block in blocks for norm in (block.q_norm, block.k_norm)],
        cache_scales=[],
        cos_sin=first.cos_sin,
        positions=at.positions,
        slots=at.slots,
        kv_indptr=None,
        kv_indices=first.pages[at.rows],
        seq_lens=at.seq_lens,
        q_indptr=at.q_indptr,
        norm_eps=first.config.norm_eps,
        **options._asdict(),
    )
