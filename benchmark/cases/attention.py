"""Decode attention and the merge of its partial results."""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmark.case import Case, Suite, normal


class AttentionInputs(NamedTuple):
    q: Tensor  # [batch * q_len, q_heads, head_dim]
    k: Tensor  # [pages, page_size, kv_heads, head_dim]; a dense cache has one page per request
    v: Tensor
    seq_lens: Tensor  # [batch]
    q_indptr: Tensor  # [batch + 1]
    block_table: Tensor  # [batch, most pages], padded with page 0
    kv_indptr: Tensor  # [batch + 1]
    kv_indices: Tensor  # the block table without its padding


@dataclass(frozen=True, kw_only=True)
class Attention(Case):
    lengths: tuple[int, ...]
    page_size: int | None = 16  # None: a dense cache, all of whose rows are full
    cache_dtype: torch.dtype = torch.bfloat16
    q_heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    q_len: int = 1
    batch_invariant: bool = False

    @property
    def batch(self) -> int:
        return len(self.lengths)

    @property
    def sm_scale(self) -> float:
        return 1 / math.sqrt(self.head_dim)

    @property
    def is_fp8(self) -> bool:
        return self.cache_dtype.itemsize == 1

    @property
    def bytes_moved(self) -> int:
        return 2 * sum(self.lengths) * self.kv_heads * self.head_dim * self.cache_dtype.itemsize

    @property
    def logits(self) -> int:
        """How many the causal mask leaves."""
        return self.q_heads * (sum(self.lengths) * self.q_len - self.batch * math.comb(self.q_len, 2))

    @property
    def flops(self) -> int:
        return 4 * self.logits * self.head_dim

    @property
    def is_eight_bit(self) -> bool:
        return self.is_fp8

    def make_inputs(self, generator: torch.Generator) -> AttentionInputs:
        device = generator.device
        page_size = self.page_size or max(self.lengths)
        page_counts = [math.ceil(length / page_size) for length in self.lengths]
        pages = sum(page_counts)
        if self.page_size is None:
            kv_indices = torch.arange(pages, dtype=torch.int32, device=device)
        else:
            kv_indices = torch.randperm(pages, generator=generator, device=device).int()

        counts = torch.tensor([0, *page_counts], device=device)
        in_use = torch.arange(max(page_counts), device=device) < counts[1:, None]
        cache_shape = (pages, page_size, self.kv_heads, self.head_dim)
        q = normal(generator, self.batch * self.q_len, self.q_heads, self.head_dim, dtype=torch.bfloat16)
        return AttentionInputs(
            q=q.to(self.cache_dtype).bfloat16(),  # exact also for the peers that multiply in FP8
            k=normal(generator, *cache_shape, dtype=torch.bfloat16).to(self.cache_dtype),
            v=normal(generator, *cache_shape, dtype=torch.bfloat16).to(self.cache_dtype),
            seq_lens=torch.tensor(self.lengths, dtype=torch.int32, device=device),
            q_indptr=torch.arange(self.batch + 1, dtype=torch.int32, device=device) * self.q_len,
            block_table=torch.zeros_like(in_use, dtype=torch.int32).masked_scatter(in_use, kv_indices),
            kv_indptr=counts.cumsum(0).int(),
            kv_indices=kv_indices,
        )

    def gather(self, cache: Tensor, block_table: Tensor, length: int) -> Tensor:
        """The first `length` tokens of each of the table's rows: [requests, kv_heads, length, head_dim]."""
        pages = block_table[:, : math.ceil(length / cache.shape[1])]
        return cache.bfloat16()[pages].flatten(1, 2)[:, :length].transpose(1, 2)

    def reference(self, inputs: AttentionInputs) -> Tensor:
        q = inputs.q.float().view(self.batch, self.q_len, self.kv_heads, -1, self.head_dim)
        caches = inputs.k.bfloat16(), inputs.v.bfloat16()
        in_future = torch.ones(self.q_len, self.q_len, dtype=torch.bool, device=q.device).triu(1)
        out = torch.empty_like(q)
        for length in set(self.lengths):
            requests = (inputs.seq_lens == length).nonzero()[:, 0]
            k, v = (self.gather(cache, inputs.block_table[requests], length) for cache in caches)
            logits = self.sm_scale * torch.einsum("bthgd,bhsd->bhgts", q[requests], k.float())
            logits[..., -self.q_len :].masked_fill_(in_future, -math.inf)
            out[requests] = torch.einsum("bhgts,bhsd->bthgd", logits.softmax(-1), v.float())
        return out.view(inputs.q.shape)


class MergeInputs(NamedTuple):
    v_a: Tensor
    s_a: Tensor  # base 2, the only base that FlashInfer takes
    v_b: Tensor
    s_b: Tensor


@dataclass(frozen=True, kw_only=True)
class Merge(Case):
    tokens: int
    heads: int = 32
    head_dim: int = 128

    @property
    def bytes_moved(self) -> int:
        state_bytes = self.tokens * self.heads * (2 * self.head_dim + 4)
        return 3 * state_bytes  # two are read and one is written

    def make_inputs(self, generator: torch.Generator) -> MergeInputs:
        def state() -> tuple[Tensor, Tensor]:
            v = normal(generator, self.tokens, self.heads, self.head_dim, dtype=torch.bfloat16)
            return v, normal(generator, self.tokens, self.heads, dtype=torch.float32)

        return MergeInputs(*state(), *state())

    def reference(self, inputs: MergeInputs) -> Tensor:
        share_of_b = torch.sigmoid((inputs.s_b - inputs.s_a) * math.log(2))
        return torch.lerp(inputs.v_a.float(), inputs.v_b.float(), share_of_b[..., None])


K = 1024
UNIFORM = {
    "1x512": (512,),
    "1x4k": (4 * K,),
    "1x32k": (32 * K,),
    "1x128k": (128 * K,),
    "16x1k": (K,) * 16,
    "64x1k": (K,) * 64,
    "64x4k": (4 * K,) * 64,
    "256x512": (512,) * 256,
}
# The traces are Llama-3.1-8B serving captures: FlashInfer-Bench's gqa_paged_decode_h32_kv8_d128_ps1.
RAGGED = {
    "skew32": (32 * K, *random.Random(0).choices(range(64, K), k=31)),
    "trace16": (241, 223, 268, 297, 476, 222, 223, 211, 256, 216, 214, 253, 209, 218, 225, 546),
    "trace64": (
        416, 399, 444, 473, 652, 398, 399, 387, 432, 392, 390, 429, 385, 394, 401, 722,
        452, 2444, 2961, 1417, 2194, 2196, 1351, 1447, 1391, 401, 579, 395, 403, 397, 412, 390,
        398, 406, 392, 794, 515, 563, 391, 390, 396, 425, 406, 411, 2757, 3046, 696, 396,
        774, 516, 386, 397, 425, 2369, 405, 1997, 1463, 681, 431, 389, 722, 790, 383, 449,
    ),
}  # fmt: skip
BATCHES = UNIFORM | RAGGED
CONTEXTS = {f"1x{n}k": (n * K,) for n in (32, 64, 128, 256, 512, 1024)}
MODELS: dict[str, dict[str, Any]] = {
    "14/2 D=64": {"q_heads": 14, "kv_heads": 2, "head_dim": 64},
    "28/4 D=128": {"q_heads": 28, "kv_heads": 4},
    "8/1 D=128": {"q_heads": 8, "kv_heads": 1},
    "8/4 D=256": {"q_heads": 8, "kv_heads": 4, "head_dim": 256},
}
MODEL_BATCHES = ("1x4k", "64x1k", "trace64")
DRAFT_HEADS, DRAFT_TOKENS = ((32, 8), (28, 4), (8, 1)), (2, 4, 8, 16)
CHUNK_CONTEXTS, CHUNK_TOKENS = {"1x2k": (2 * K,), "1x8k": (8 * K,)}, (256, 2048)  # with the chunk
CACHES = {"bf16": torch.bfloat16, "FP8": torch.float8_e4m3fn}


def _cases(batches: Mapping[str, tuple[int, ...]], **options: Any) -> list[Attention]:
    return [Attention(name=name, lengths=lengths, **options) for name, lengths in batches.items()]


def _drafts(cache_dtype: torch.dtype) -> list[Attention]:
    return [
        Attention(
            name=f"{q_heads}/{kv_heads} {batch}, {tokens} tokens",
            column=f"{tokens} tokens",
            lengths=BATCHES[batch],
            cache_dtype=cache_dtype,
            q_heads=q_heads,
            kv_heads=kv_heads,
            q_len=tokens,
        )
        for q_heads, kv_heads in DRAFT_HEADS
        for batch in MODEL_BATCHES
        for tokens in DRAFT_TOKENS
    ]


def _chunks(cache_dtype: torch.dtype) -> list[Attention]:
    return [
        Attention(
            name=f"{context}, {tokens} tokens",
            column=f"{tokens} tokens",
            lengths=lengths,
            cache_dtype=cache_dtype,
            q_len=tokens,
        )
        for context, lengths in CHUNK_CONTEXTS.items()
        for tokens in CHUNK_TOKENS
    ]


PAGED = ("decodeops", "flashinfer", "xqa", "fa3")
SUITES = [
    Suite(
        "attention-page1",
        "Paged attention, bf16, page 1",
        _cases(BATCHES, page_size=1),
        ("decodeops", "flashinfer", "fa3"),
    ),
    Suite(
        "attention-page16",
        "Paged attention, bf16, page 16",
        _cases(BATCHES),
        PAGED,
        headline=True,
    ),
    Suite(
        "attention-fp8",
        "Paged attention, FP8, page 16",
        _cases(BATCHES, cache_dtype=torch.float8_e4m3fn),
        PAGED,
        headline=True,
    ),
    Suite(
        "attention-dense",
        "Dense attention, bf16",
        _cases(UNIFORM, page_size=None),
        ("decodeops", "cudnn"),
        headline=True,
    ),
    Suite(
        "attention-models",
        "Paged attention, other models",
        [
            Attention(name=f"{model} {batch}", lengths=BATCHES[batch], **shape)
            for model, shape in MODELS.items()
            for batch in MODEL_BATCHES
        ],
        PAGED,
    ),
    *(
        Suite(f"attention-drafts-{name.lower()}", f"Drafts, {name}", _drafts(dtype), PAGED, headline=True)
        for name, dtype in CACHES.items()
    ),
    *(
        Suite(
            f"attention-chunks-{name.lower()}", f"Prompt chunks, {name}", _chunks(dtype), ("decodeops", "fa3")
        )
        for name, dtype in CACHES.items()
    ),
    Suite(
        "attention-invariant",
        "Paged attention, bf16, page 16, `batch_invariant`",
        _cases(BATCHES, batch_invariant=True),
        ("decodeops",),
        variant_of="attention-page16",
    ),
    Suite("attention-scaling", "Paged attention, up to a million tokens", _cases(CONTEXTS), PAGED),
    Suite(
        "attention-host",
        "Host time of an eager attention call",
        [
            Attention(name="dense 1x512", lengths=(512,), page_size=None, host_time=True),
            Attention(name="paged 1x512", lengths=(512,), host_time=True),
        ],
        ("decodeops", "sdpa"),
    ),
    Suite(
        "merge-state",
        "merge_state, bf16",
        [Merge(name="16x32x128 from L2", tokens=16, from_l2=True), Merge(name="4096x32x128", tokens=4096)],
        ("decodeops", "flashinfer"),
    ),
]
