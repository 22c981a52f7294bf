"""Samples for the ops of a dense model's step."""

import torch
from torch import Tensor

from decodeops import formats
from decodeops._samples import Arguments


def samples() -> dict[str, Arguments]:
    """The sequences and the logits are long enough to be split among blocks."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int, dtype: torch.dtype = torch.float16) -> Tensor:
        return torch.randn(shape, generator=generator).to(dtype)

    def destinations() -> Arguments:
        return {"out": torch.zeros_like(q), "lse": torch.zeros(q.shape[:2])}

    q, k, v = normal(3, 8, 128), normal(3, 1024, 2, 128), normal(3, 1024, 2, 128)
    lengths = torch.tensor([1000, 17, 0])
    caches = {"k_cache": k.view(-1, 16, 2, 128), "v_cache": v.view(-1, 16, 2, 128)}
    table = torch.randperm(192, generator=generator).view(3, 64)
    dense = {"q": q, "k": k, "v": v, "seq_lens": lengths}
    paged = {"q": q, **caches, "kv_indptr": None, "kv_indices": table, "seq_lens": lengths}
    parts, lses = normal(3, 4, 8, 128), normal(3, 4, 8, dtype=torch.float32)
    pair = {"v_a": parts[:, 0], "s_a": lses[:, 0], "v_b": parts[:, 1], "s_b": lses[:, 1]}
    new_tokens = {"k": normal(3, 2, 128), "v": normal(3, 2, 128), "slots": torch.tensor([1000, -1, 5])}
    weight, x = normal(520, 1024) / 32, normal(2, 1024)
    int4 = formats.quantize_int4(weight, symmetric=False)._asdict()
    fp4 = formats.quantize_nvfp4(weight)._asdict()
    filters = {"top_k": torch.tensor([50, 0, 2000]), "top_p": torch.tensor(0.9)}
    norm = {"x": x, "weight": normal(1024)}
    angles = normal(16, 64, dtype=torch.float32)
    cos_sin = torch.cat((angles.cos(), angles.sin()), dim=1)
    rotation = {"q": q, "k": new_tokens["k"], "cos_sin": cos_sin, "positions": torch.tensor([15, 0, 7])}
    free_slots = 16 * table[:, -1]
    next_step = {"slots": free_slots, "kv_indptr": None, "kv_indices": table, "cache_lens": lengths}
    history = torch.randint(4, (3, 1024), generator=generator)
    return {
        "flash_decode": dense,
        "flash_decode_out": destinations() | dense,
        "gqa_paged_decode": paged,
        "gqa_paged_decode_out": destinations() | paged,
        "merge_state": pair,
        "merge_state_out": destinations() | pair,
        "merge_states": {"v": parts, "s": lses},
        "append_kv": caches | new_tokens,
        "gemv": {"x": x, "weight": weight},
        "gemv_int4": {"x": x, **int4},
        "fp4_gemv": {"x": x, **fp4},
        "dequantize_int4": int4,
        "dequantize_fp4": {**fp4, "out_dtype": torch.float16},
        "quantize_fp4": {"x": x, "global_scale": torch.tensor(500.0)},
        "rmsnorm": norm,
        "fused_add_rmsnorm": norm | {"residual": normal(2, 1024)},
        "silu_and_mul": {"x": x},
        "gelu_and_mul": {"x": x},
        "rope": rotation,
        "rope_append_kv": rotation | caches | new_tokens | {"q_norm": normal(128), "k_norm": normal(128)},
        "rope_paged_decode": {"out": torch.zeros_like(q)} | rotation | caches | new_tokens | next_step,
        "argmax": {"logits": normal(2, 151936)},
        "sample": {"logits": normal(3, 50000), "seeds": lengths, "offsets": lengths, **filters},
        "renorm_probs": {"probs": normal(3, 50000).exp(), **filters},
        "apply_token_bitmask": {"logits": x, "bitmask": int4["weight"][:2, :32]},
        "find_candidate_draft": {"history": history, "seq_lens": lengths},
    }
