"""The transformer of Llama, Mistral, Qwen2, Qwen3 and Qwen3-MoE."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import decodeops
from decodeops.models import layout
from decodeops.models.cache import Placement, attend
from decodeops.models.config import ModelConfig, UnsupportedModel
from decodeops.models.mixture import MixtureMlp
from decodeops.models.persistent import run_blocks
from decodeops.models.projections import FloatLinear, Loader, Quantizer, choose_quantizer, project

DTYPES = (torch.bfloat16, torch.float16)


class DecoderBlock(nn.Module):
    """Attention and a gated MLP or experts, each after an RMSNorm, with a KV cache of `batch_size` rows.

    Args:
        config: The model's sizes.
        batch_size: Rows of the cache.
        max_length: Tokens that each row can hold.
        device: Of the weights and the cache.
        dtype: bf16 or fp16, of the activations, the cache and unquantised weights.
        batch_invariant: Gives a token the same bits whatever else a pass of up to 32 tokens a row holds.
        cos_sin: A rotary table to share with other blocks.
        index: The block's place in the model, which decides whether it has experts or a sliding window.

    Attributes:
        length: The tokens that `forward` has put in each row of the cache.
    """

    cos_sin: Tensor
    pages: Tensor

    def __init__(
        self,
        config: ModelConfig,
        batch_size: int = 1,
        max_length: int = 2048,
        *,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.bfloat16,
        batch_invariant: bool = False,
        cos_sin: Tensor | None = None,
        index: int = 0,
    ) -> None:
        super().__init__()
        check_cache_size(config, batch_size, max_length)
        if dtype not in DTYPES:
            raise ValueError(f"dtype must be bfloat16 or float16, got {dtype}")
        self.config, self.index, self.batch_invariant = config, index, batch_invariant
        self.batch_size, self.max_length, self.length = batch_size, max_length, 0
        window = config.window_of(index)
        self.window = window if window and window < max_length else None
        self.is_loaded = False
        shape = (batch_size, max_length, config.kv_heads, config.head_size)
        with torch.inference_mode(False):  # Or the cache could be written only in that mode
            self.k_cache = nn.Buffer(torch.empty(shape, device=device, dtype=dtype), persistent=False)
            self.v_cache = nn.Buffer(torch.empty_like(self.k_cache), persistent=False)
        if cos_sin is None:
            cos_sin = config.rotary.table(max_length, config.head_size).to(device)
        self.register_buffer("cos_sin", cos_sin, persistent=False)
        self.register_buffer("pages", torch.arange(batch_size, device=device)[:, None], persistent=False)

    def load_weights(
        self, tensors: layout.Tensors, prefix: str = "", *, quantize: str | Quantizer | None = None
    ) -> None:
        """Copies the block's weights, and empties its cache. If it raises, the block is as it was.

        Args:
            tensors: By their Hugging Face names, such as "<prefix>self_attn.q_proj.weight". They are floats,
                or FP8 or 4-bit as `config.quantization` describes.
            prefix: Such as "model.layers.0.".
            quantize: "int4", "nvfp4", "fp8", or a function such as `formats.quantize_int4`, for float
                weights. It leaves a router as it is.
        """
        config, device, dtype = self.config, self.k_cache.device, self.k_cache.dtype
        quantizer = choose_quantizer(quantize, config.quantization)
        own = layout.unstack_experts(
            {name: each for name, each in tensors.items() if name.startswith(prefix)}
        )
        layout.check_tensors(layout.block_shapes(config, prefix, self.index), own, config.quantization)
        load = Loader(own, prefix, device, dtype, config.quantization, quantizer, self.batch_invariant)
        qkv = load.linear("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", bias=config.qkv_bias)
        out = load.linear("self_attn.o_proj", bias=config.output_bias)
        if mixture := config.mixture_of(self.index):
            self.qkv, self.out, self.experts = qkv, out, MixtureMlp(mixture, load)
        else:
            gate_up = load.linear("mlp.gate_proj", "mlp.up_proj", bias=config.mlp_bias, gated=True)
            down = load.linear("mlp.down_proj", bias=config.mlp_bias)
            self.qkv, self.out, self.gate_up, self.down = qkv, out, gate_up, down
        self.attention_norm = nn.Buffer(load.tensor("input_layernorm.weight"))
        self.mlp_norm = nn.Buffer(load.tensor("post_attention_layernorm.weight"))
        self.q_norm = nn.Buffer(load.tensor("self_attn.q_norm.weight")) if config.qk_norm else None
        self.k_norm = nn.Buffer(load.tensor("self_attn.k_norm.weight")) if config.qk_norm else None
        self.is_loaded, self.length = True, 0

    def step(self, x: Tensor, at: Placement) -> Tensor:
        """Every kernel of the block, on hidden states [T, hidden]. A CUDA graph can hold it."""
        config, eps = self.config, self.config.norm_eps
        qkv = project(self.qkv, x, norm_weight=self.attention_norm, norm_eps=eps)
        heads = qkv.unflatten(1, (-1, config.head_size))
        q, k, v = heads.split([config.heads, config.kv_heads, config.kv_heads], dim=1)
        x = project(self.out, self._attend(q, k, v, at).flatten(1), residual=x)

        if config.mixture_of(self.index):
            return self.experts(decodeops.rmsnorm(x, self.mlp_norm, eps), residual=x)
        inner = project(self.gate_up, x, norm_weight=self.mlp_norm, norm_eps=eps, gated=True)
        return project(self.down, inner, residual=x)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, at: Placement) -> Tensor:
        """RoPE, the cache write and attention."""
        config, caches = self.config, (self.k_cache, self.v_cache)
        new = k, v, self.cos_sin, at.positions, at.slots
        norms: dict[str, Any] = {"q_norm": self.q_norm, "k_norm": self.k_norm, "norm_eps": config.norm_eps}
        # It would read the keys again for each 8 query heads of a KV head.
        suits_one_op = config.head_size in range(16, 129, 16) and config.heads <= 8 * config.kv_heads
        if suits_one_op and at.width == 1 and not self.batch_invariant:
            out = q.new_empty(q.shape)
            decodeops.rope_paged_decode(
                out, *caches, q, *new, None, self.pages[at.rows], at.positions, window=self.window, **norms
            )
            return out
        decodeops.rope_append_kv(q, *caches, *new, **norms)
        return attend(q, *caches, at, self.window, self.batch_invariant)

    def forward(self, hidden_states: Tensor) -> Tensor:
        """Appends one or more tokens to each row: [batch_size, tokens, hidden] in, and the same out."""
        cache, hidden_size = self.k_cache, self.config.hidden_size
        if hidden_states.dim() != 3 or hidden_states.shape[::2] != (self.batch_size, hidden_size):
            raise ValueError(
                f"hidden_states must be [{self.batch_size}, tokens, {hidden_size}], "
                f"got {list(hidden_states.shape)}"
            )
        if (hidden_states.dtype, hidden_states.device) != (cache.dtype, cache.device):
            raise ValueError(
                f"hidden_states must be {cache.dtype} on {cache.device}, "
                f"got {hidden_states.dtype} on {hidden_states.device}"
            )
        at = self.place(hidden_states.shape[1])
        x = self.step(hidden_states.detach().flatten(0, 1), at)
        self.length += at.width
        return x.view(hidden_states.shape)

    def place(self, tokens: int) -> Placement:
        """Where each row's next tokens go, if they fit."""
        if not self.is_loaded:
            raise RuntimeError("there are no weights yet: call load_weights first")
        if tokens < 1:
            raise ValueError("a pass needs at least one token, got none")
        if self.length + tokens > self.max_length:
            raise ValueError(
                f"the KV cache would overflow: it holds {self.length} of {self.max_length} tokens, "
                f"and {tokens} more came"
            )
        return Placement.span(
            range(self.batch_size), self.length, tokens, self.max_length, self.k_cache.device
        )

    def rollback_kv_cache(self, n: int) -> None:
        """Forgets the last n tokens of each row."""
        if not isinstance(n, int) or not 0 <= n <= self.length:
            raise ValueError(f"cannot roll back {n!r} tokens: the KV cache holds {self.length}")
        self.length -= n


class Decoder(nn.Module):
    """The embedding, the blocks and the output head. Its arguments are `DecoderBlock`'s.

    Attributes:
        fuses_layers: On by default. A pass of a few tokens then runs its blocks as one `decoder_layers`.
    """

    def __init__(
        self,
        config: ModelConfig,
        batch_size: int = 1,
        max_length: int = 2048,
        *,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.bfloat16,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__()
        self.config, self.batch_size, self.max_length = config, batch_size, max_length
        options: dict[str, Any] = {"device": device, "dtype": dtype, "batch_invariant": batch_invariant}
        first = DecoderBlock(config, batch_size, max_length, **options)
        self.blocks = [first] + [
            DecoderBlock(config, batch_size, max_length, **options, cos_sin=first.cos_sin, index=index)
            for index in range(1, config.layers)
        ]
        self.layers = nn.ModuleList(self.blocks)  # Registers them. The plain list keeps their type
        self.is_loaded, self.fuses_layers = False, True
        self.cache_epoch = 0  # Lets a generation notice that something else has used the cache

    @property
    def device(self) -> torch.device:
        return self.blocks[0].k_cache.device

    @property
    def length(self) -> int:
        """The tokens that `forward` has put in each row of the cache."""
        return self.blocks[0].length

    def load_weights(
        self,
        tensors: layout.Tensors,
        *,
        quantize: str | Quantizer | None = None,
        progress: Callable[[list[DecoderBlock]], Iterable[DecoderBlock]] = iter,
    ) -> None:
        """`DecoderBlock.load_weights` for a whole model. `quantize` leaves the embedding and the head."""
        config, first = self.config, self.blocks[0]
        layout.check_model(config, tensors)
        self.is_loaded = False
        self.clear_kv_cache()
        for index, block in enumerate(progress(self.blocks)):
            block.load_weights(tensors, layout.block_prefix(index), quantize=quantize)
        dtype, invariant = first.k_cache.dtype, first.batch_invariant
        load = Loader(tensors, "", self.device, dtype, config.quantization, None, invariant)
        self.embedding = nn.Buffer(load.tensor(layout.EMBEDDING))
        self.norm = nn.Buffer(load.tensor(layout.FINAL_NORM))
        if layout.is_packed(tensors, layout.HEAD):
            self.head = load.linear(layout.HEAD)
        else:  # Logits rounded to 16 bits would often tie
            weight = self.embedding if config.tied_embeddings else load.tensor(f"{layout.HEAD}.weight")
            self.head = FloatLinear(weight, None, invariant, out_dtype=torch.float32)
        self.is_loaded = True

    def step(self, tokens: Tensor, at: Placement) -> Tensor:
        """From token ids [T] to what the head takes, [T, hidden]. A CUDA graph can hold it."""
        x = F.embedding(tokens, self.embedding)
        if self.fuses_layers:
            x = run_blocks(self.blocks, x, at)
        else:
            for block in self.blocks:
                x = block.step(x, at)
        return decodeops.rmsnorm(x, self.norm, self.config.norm_eps)

    def forward(self, tokens: Tensor) -> Tensor:
        """Appends token ids [batch_size, tokens], and returns fp32 logits [batch_size, tokens, vocab]."""
        if tokens.dim() != 2 or len(tokens) != self.batch_size:
            raise ValueError(f"tokens must be [{self.batch_size}, tokens], got {list(tokens.shape)}")
        self.check_tokens(tokens.flatten().tolist())
        at = self.blocks[0].place(tokens.shape[1])
        self.cache_epoch += 1
        logits = self.head(self.step(tokens.flatten().to(self.device, torch.int64), at))
        for block in self.blocks:
            block.length += at.width
        return logits.float().unflatten(0, tokens.shape)

    def check_tokens(self, tokens: Iterable[int]) -> None:
        """Raises unless the model can run them. A bad id would end the process's use of the GPU."""
        if not self.is_loaded:
            raise RuntimeError("there are no weights yet: call load_weights first")
        for token in tokens:
            if not isinstance(token, int):
                raise ValueError(
                    f"token ids must be Python ints, as from `encode` or `tolist`, got {token!r}"
                )
            if not 0 <= token < self.config.vocab_size:
                raise ValueError(f"token ids must be from 0 to {self.config.vocab_size - 1}, got {token!r}")

    def rollback_kv_cache(self, n: int) -> None:
        """Forgets the last n tokens of each row."""
        for block in self.blocks:
            block.rollback_kv_cache(n)

    def clear_kv_cache(self) -> None:
        for block in self.blocks:
            block.length = 0
        self.cache_epoch += 1


def check_cache_size(config: ModelConfig, batch_size: int, max_length: int) -> None:
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, got {batch_size}")
    if not 1 <= max_length <= config.max_positions:
        raise ValueError(f"max_length must be from 1 to the model's {config.max_positions}, got {max_length}")
    if config.length_limit and max_length > config.length_limit.size:
        setting, size = config.length_limit
        raise UnsupportedModel(
            f"{setting}={size} is not supported in a context of {max_length} tokens: "
            f"this family's masks do not follow it, so max_length must be at most {size}"
        )
