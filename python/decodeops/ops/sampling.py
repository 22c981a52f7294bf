"""Choosing a token from logits."""

import torch
from torch import Tensor

from decodeops import reference
from decodeops.ops._register import register, returns_nothing


def argmax(logits: Tensor) -> Tensor:
    """The int32 index [...] of the largest value in each row of `logits` [..., V].

    As in `torch.argmax`, NaN counts as the largest value, and the lowest index wins a tie.
    """
    return torch.ops.decodeops.argmax.default(logits)


def _argmax_fake(logits: Tensor) -> Tensor:
    return logits.new_empty(logits.shape[:-1], dtype=torch.int32)


register("argmax", _argmax_fake, reference.argmax)


def _tensor(setting: Tensor | float | None, dtype: torch.dtype, like: Tensor) -> Tensor | None:
    if setting is None or isinstance(setting, Tensor):
        return setting
    if isinstance(setting, float) and not dtype.is_floating_point:
        raise TypeError(f"seeds, offsets and top_k must be integers, got {setting}")
    return like.new_full((), setting, dtype=dtype)


def _random_bits(name: str, value: Tensor | int, like: Tensor) -> Tensor | None:
    """Takes what `torch.manual_seed` takes: 64 bits, as a signed or an unsigned number."""
    if isinstance(value, Tensor | float):
        return _tensor(value, torch.int64, like)
    value = int(value)
    if not -(2**63) <= value < 2**64:
        raise ValueError(f"sample: {name} must be from -2^63 to 2^64 - 1, got {value}")
    signed = (value + 2**63) % 2**64 - 2**63
    if torch.compiler.is_compiling():
        return torch.ops.decodeops_compile.int64_tensor(signed, like.device)
    return _int64_tensor(signed, like.device)


def _int64_tensor(value: int, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=torch.int64, device=device)


# Inductor would do the arithmetic above in a kernel, where it overflows. An op's arguments stay in Python.
_INT64_TENSOR = "decodeops_compile::int64_tensor"
torch.library.define(_INT64_TENSOR, "(SymInt value, Device device) -> Tensor")
torch.library.impl(_INT64_TENSOR, "default", _int64_tensor)
torch.library.register_fake(_INT64_TENSOR, lambda value, device: _int64_tensor(0, device))


def _filters(
    top_k: Tensor | int | None, top_p: Tensor | float | None, min_p: Tensor | float | None, like: Tensor
) -> dict[str, Tensor | None]:
    return {
        "top_k": _tensor(top_k, torch.int64, like),
        "top_p": _tensor(top_p, torch.float32, like),
        "min_p": _tensor(min_p, torch.float32, like),
    }


def sample(
    logits: Tensor,
    seeds: Tensor | int,
    offsets: Tensor | int,
    *,
    temperature: Tensor | float | None = None,
    top_k: Tensor | int | None = None,
    top_p: Tensor | float | None = None,
    min_p: Tensor | float | None = None,
    from_probs: bool = False,
) -> Tensor:
    """Draws an int32 token [B] from each row of `logits` [B, V], after the filters, in the order below.

    Each setting is a tensor [B], or one value for all rows. A Python number costs a small launch.
    A row with a NaN, a +inf or no possible token gives its `argmax`.

    Args:
        logits: Float [B, V].
        seeds: With the offset, all of a row's randomness. Give each request its own. Both are 64 bits,
            signed or not, so any value of `torch.seed()` will do.
        offsets: Give each draw of a request its own, such as the token's position.
        temperature: Divides the logits. 0 gives `argmax`.
        top_k: Keeps the k likeliest tokens, the lowest index first among equals. 0 or less keeps all.
        top_p: Keeps the fewest of those that hold this share of their probability.
        min_p: Keeps the tokens that are at least this times as likely as the likeliest.
        from_probs: The rows are probabilities, which need not add up to 1.
    """
    return torch.ops.decodeops.sample.default(
        logits,
        _random_bits("seeds", seeds, logits),
        _random_bits("offsets", offsets, logits),
        temperature=_tensor(temperature, torch.float32, logits),
        **_filters(top_k, top_p, min_p, logits),
        from_probs=from_probs,
    )


def _sample_fake(logits: Tensor, *args: object, **options: object) -> Tensor:
    return _argmax_fake(logits)


register("sample", _sample_fake, reference.sample)


def renorm_probs(
    probs: Tensor,
    *,
    top_k: Tensor | int | None = None,
    top_p: Tensor | float | None = None,
    min_p: Tensor | float | None = None,
) -> Tensor:
    """The distribution that `sample` draws from: of `probs` [B, V], those that it keeps, over their sum.

    A row with a NaN, a +inf or nothing positive becomes all NaN.
    """
    return torch.ops.decodeops.renorm_probs.default(probs, **_filters(top_k, top_p, min_p, probs))


def _renorm_probs_fake(probs: Tensor, **options: object) -> Tensor:
    return probs.new_empty(probs.shape)


register("renorm_probs", _renorm_probs_fake, reference.renorm_probs)


def apply_token_bitmask(logits: Tensor, bitmask: Tensor, indices: Tensor | None = None) -> None:
    """Sets to -inf, in place, the logits of the tokens that a grammar forbids.

    Args:
        logits: Float [B, V].
        bitmask: int32 [B, W], as XGrammar fills it: token t is allowed if bit t % 32 of word t // 32 is set.
            Tokens from 32 * W on are left alone.
        indices: The rows to mask, all by default. They index both tensors, whose heights may then differ.
    """
    torch.ops.decodeops.apply_token_bitmask.default(logits, bitmask, indices)


register("apply_token_bitmask", returns_nothing, reference.apply_token_bitmask)
