"""Calls of FlashInfer's decode wrapper, and what they mean, written from FlashInfer's side."""

import math
from itertools import accumulate, pairwise

import torch

from support.tensors import BF16, E4M3, E5M2, F16, F32, Random

# Each variant is the arguments of a `Problem`.
VARIANTS = {
    "plain": {},
    "HND": {"layout": "HND"},
    "pair": {"stacked": False},
    "HND-pair": {"layout": "HND", "stacked": False},
    "page1": {"page_size": 1},
    "page1-squeezed": {"page_size": 1, "squeezed": True},
    "page1-squeezed-HND-pair": {"page_size": 1, "squeezed": True, "layout": "HND", "stacked": False},
    "page5": {"page_size": 5},
    "padded": {"lengths": (40, 0, 16, 0)},
    "sm_scale": {"plan": {"sm_scale": 0.05}},
    "scales": {"run": {"q_scale": 0.5, "k_scale": 1.5, "v_scale": 0.3}},
    "four-tokens": {"plan": {"q_len_per_req": 4}, "lengths": (4, 18, 300)},
    "no-split": {"plan": {"disable_split_kv": True}},
    "fixed-split": {"plan": {"fixed_split_size": 4}},
    "e4m3": {"kv_dtype": E4M3, "run": {"k_scale": 0.7, "v_scale": 0.4}},
    "d64": {"head_size": 64, "heads": (14, 2)},
    "d256": {"head_size": 256, "heads": (4, 2)},
    "f16": {"dtype": F16},
    "e5m2": {"kv_dtype": E5M2},
    "window0": {"plan": {"window_left": 0}},
    "window": {"plan": {"window_left": 16}},
    "window-four-tokens": {"plan": {"window_left": 5, "q_len_per_req": 4}, "lengths": (4, 18, 300)},
    "soft-cap": {"plan": {"logits_soft_cap": 1.5}, "run": {"k_scale": 2.0}},
    "alibi": {"plan": {"pos_encoding_mode": "ALIBI"}, "heads": (12, 2)},
    "alibi-three-tokens": {"plan": {"pos_encoding_mode": "ALIBI", "q_len_per_req": 3}, "lengths": (3, 40)},
}
# FlashInfer's `fa2` kernels have no fp32 or sinks, and want a key for each query token.
OUR_VARIANTS = VARIANTS | {
    "padded-alibi": {"plan": {"pos_encoding_mode": "ALIBI", "q_len_per_req": 3}, "lengths": (4, 0, 129)},
    "f32": {"dtype": F32},
    "sinks": {"sinks": True, "lengths": (1, 0, 33), "run": {"v_scale": 0.5}},
}


class Problem:
    """A step's page table, queries and cache. The cache's size does not depend on `lengths`."""

    PAGED_TOKENS = 640

    def __init__(
        self,
        device,
        *,
        seed=0,
        lengths=(1, 16, 17, 300),
        heads=(8, 2),
        head_size=128,
        page_size=16,
        dtype=BF16,
        kv_dtype=None,
        layout="NHD",
        stacked=True,
        squeezed=False,
        sinks=False,
        plan=(),
        run=(),
    ):
        random = Random(seed)
        self.device, self.lengths, self.layout = device, lengths, layout
        self.plan_options = {"q_data_type": dtype, "kv_data_type": kv_dtype} | dict(plan)
        self.run_options = dict(run) | ({"sinks": random.normal((heads[0],)).to(device)} if sinks else {})
        self.sizes = (*heads, head_size, page_size)

        page_count = self.PAGED_TOKENS // page_size
        indptr = [0, *accumulate(math.ceil(length / page_size) for length in lengths)]
        # An empty request has no last page. Engines put a 1 there.
        last_page_len = [(length - 1) % page_size + 1 if length else 1 for length in lengths]
        indices = random.permutation(page_count)[: indptr[-1]].tolist()
        self.table = [torch.tensor(x, dtype=torch.int32).to(device) for x in (indptr, indices, last_page_len)]

        tokens = len(lengths) * self.plan_options.get("q_len_per_req", 1)
        self.q = random.uniform((tokens, heads[0], head_size), -2, 2, dtype).to(device)
        self.pages = random.uniform((page_count, 2, page_size, heads[1], head_size), -2, 2, kv_dtype or dtype)
        cache = self.pages.to(device)
        if squeezed:
            cache = cache.squeeze(2)
        elif layout == "HND":
            cache = cache.transpose(2, 3).contiguous()
        self.cache = cache if stacked else tuple(half.contiguous() for half in cache.unbind(1))

    def graph_options(self):
        """The constructor's arguments for use in a CUDA graph."""
        requests = len(self.lengths)
        sizes = {"indptr": requests + 1, "indices": len(self.pages), "last_page_len": requests}
        return {"use_cuda_graph": True} | {
            f"paged_kv_{name}_buffer": torch.zeros(size, dtype=torch.int32, device=self.device)
            for name, size in sizes.items()
        }

    def plan(self, wrapper, **changes):
        wrapper.plan(*self.table, *self.sizes, **self.plan_options | changes)
        return wrapper

    def run(self, wrapper, **changes):
        return wrapper.run(self.q, self.cache, **{"return_lse": True} | self.run_options | changes)

    def expected(self):
        """The output and the base-2 LSE, in float64."""
        options = self.plan_options | self.run_options
        q_heads, kv_heads, head_size, _ = self.sizes
        scale = (
            options.get("sm_scale", head_size**-0.5) * options.get("q_scale", 1) * options.get("k_scale", 1)
        )
        indptr, indices, _ = (part.tolist() for part in self.table)
        queries = self.q.cpu().double().chunk(len(self.lengths))
        outs, lses = [], []
        for q, length, (first, end) in zip(queries, self.lengths, pairwise(indptr), strict=True):
            tokens = self.pages.double()[indices[first:end]].transpose(0, 1).flatten(1, 2)[:, :length]
            k, v = tokens.repeat_interleave(q_heads // kv_heads, dim=2)
            logits = scale * torch.einsum("qhd,khd->qhk", q, k)
            key, query = torch.arange(length), torch.arange(len(q)).view(-1, 1, 1)
            if options.get("pos_encoding_mode") == "ALIBI":
                logits += _alibi_slopes(q_heads)[:, None] * (key - query)
            if cap := options.get("logits_soft_cap"):
                logits = cap * (logits / cap).tanh()
            age = length - len(q) + query - key
            logits.masked_fill_((age < 0) | (age > options.get("window_left", length)), -math.inf)
            lse = logits.logsumexp(dim=2)
            if "sinks" in options:
                lse = lse.logaddexp(options["sinks"].cpu().double())
            weights = (logits - lse[..., None]).exp()
            outs.append(torch.einsum("qhk,khd->qhd", weights, v) * options.get("v_scale", 1))
            lses.append(lse / math.log(2))
        return torch.cat(outs), torch.cat(lses)

    def check(self, results):
        """Values of V are at most 2, and each meets two roundings: its weight's and the output's."""
        (out, lse), (expected_out, expected_lse) = results, self.expected()
        assert (out.dtype, lse.dtype) == (self.q.dtype, F32)
        tolerance = max(2 * torch.finfo(out.dtype).eps, 1e-5)
        torch.testing.assert_close(out.cpu().double(), expected_out, rtol=0, atol=tolerance)
        torch.testing.assert_close(lse.cpu().double(), expected_lse, rtol=1e-5, atol=1e-4)


def _alibi_slopes(heads):
    """As the ALiBi paper has them."""
    if math.log2(heads).is_integer():
        return 2 ** (-8 * torch.arange(1, heads + 1, dtype=torch.float64) / heads)
    fewer = 2 ** int(math.log2(heads))
    return torch.cat([_alibi_slopes(fewer), _alibi_slopes(2 * fewer)[::2]])[:heads]
