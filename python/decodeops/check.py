"""`decodeops check`: runs each op against its reference."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import decodeops
from decodeops import _library, formats, reference

Arguments = dict[str, Any]


def check(device: str) -> bool:
    """Prints a line for each op, and returns whether all of them matched."""
    facts = {"decodeops": decodeops.__version__, "torch": torch.__version__, **_library.build_info()}
    for name, fact in {**facts, "device": _describe(device)}.items():
        print(f"{name:22}{fact}")
    print()

    passed = True
    for op, args in (_samples() | _tree_and_transfer_samples()).items():
        try:
            _compare(op, args, device)
            print(f"{op:22}ok")
        except (AssertionError, RuntimeError) as error:
            print(f"{op:22}FAILED: {error}")
            passed = False
    return passed


def _describe(device: str) -> str:
    if device == "cpu":
        return "CPU, where the ops use their references: the kernels were not run"
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} multiprocessors"


def _samples() -> dict[str, Arguments]:
    """CPU arguments for each op. The sequences and the logits are long enough to be split among blocks."""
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
        "argmax": {"logits": normal(2, 151936)},
        "sample": {"logits": normal(3, 50000), "seeds": lengths, "offsets": lengths, **filters},
        "renorm_probs": {"probs": normal(3, 50000).exp(), **filters},
        "apply_token_bitmask": {"logits": x, "bitmask": int4["weight"][:2, :32]},
        "find_candidate_draft": {"history": history, "lengths": lengths},
    }


def _tree_and_transfer_samples() -> dict[str, Arguments]:
    generator = torch.Generator().manual_seed(0)
    search: Arguments = {
        "parent_list": torch.tensor([[-1, 0, 1]] * 2),
        "selected_index": torch.tensor([[0, 1, 2, 3], [0, 1, 2, 4]]),
        "seq_lens": torch.tensor([7, 30]),
        "topk": 2,
    }
    names = "tree_mask", "positions", "retrieve_index", "next_token", "next_sibling"
    tree = dict(zip(names, reference.build_tree(**search), strict=True))
    drafts = {"candidates": torch.arange(5).repeat(2, 1), "depth": 2} | {
        name: tree[name] for name in names[3:]
    }
    probs = (4 * torch.randn((2, 5, 32000), generator=generator)).softmax(dim=-1)
    randomness = {"seeds": torch.tensor([1, 2]), "offsets": torch.tensor([0, 9])}
    segments = {"x_indptr": torch.tensor([0, 13, 5000]), "y_indptr": torch.tensor([0, 2, 626])}
    pools = list(torch.randn((4, 20, 8, 128), generator=generator).half())
    slots = {"dst_slots": torch.tensor([3, -1, 19]), "src_slots": torch.tensor([0, 5, 11])}
    return {
        "build_tree": search,
        "build_tree_out": {name: torch.zeros_like(result) for name, result in tree.items()} | search,
        "verify_tree_greedy": drafts | {"target_tokens": torch.tensor([[1, 4, 8, 8, 9], [2, 8, 9, 8, 8]])},
        "verify_tree_sampling": drafts | randomness | {"target_probs": probs},
        "segment_packbits": {"y": torch.zeros(626, dtype=torch.uint8), "x": torch.arange(5000) % 3 == 0}
        | segments,
        "transfer_kv": {"dst": pools[:2], "src": pools[2:]} | slots,
    }


def _compare(op: str, args: Arguments, device: str) -> None:
    destinations = _library.destinations(op)
    inputs = {name: value for name, value in args.items() if name not in destinations}
    expected = _results(reference, op.removesuffix("_out"), inputs, "cpu")
    actual = _results(decodeops, op, args, device)
    for result, right in zip(actual, expected, strict=True):
        # Two fp16 ulps of values near 1, which the samples' results are. Ids, codes and FP8 must be equal.
        tolerance = 2e-3 if right.is_floating_point() and right.element_size() > 1 else 0
        torch.testing.assert_close(result.cpu(), right, rtol=tolerance, atol=tolerance)


def _results(module: object, op: str, args: Arguments, device: str) -> list[Tensor]:
    """What the op returns, or else writes to, when it is run on copies of the arguments."""
    args = tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), args)
    returned = getattr(module, op)(**args)
    return tree_leaves(
        [args[name] for name in _library.written_arguments(op)] if returned is None else returned
    )
