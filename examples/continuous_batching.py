"""A serving loop in miniature: a paged KV cache, continuous batching, chunked prefill, CUDA graphs, sampling.

    python examples/continuous_batching.py "Name a colour." "What is the capital of France?"

It runs dense Llama, Mistral and Qwen models that are stored in 16 bits. Requests join the batch as soon as
there are pages for them, and leave it as they end. Each step gives one token to every request that is
decoding, and spends the rest of its budget on chunks of prompts.
"""

import argparse
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import decodeops
from decodeops import models

PAGE_SIZE = 16


@dataclass(eq=False)
class Request:
    prompt: list[int]
    max_new_tokens: int
    temperature: float = 0.0
    seed: int = 0
    answer: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # How many of its tokens have their keys and values in those pages

    def uncached(self) -> list[int]:
        return (self.prompt + self.answer)[self.cached :]


class Model:
    """The weights, the cache, and a pass in which nothing is read back, so that a graph can hold it."""

    def __init__(self, checkpoint: models.Checkpoint, pages: int, device: str) -> None:
        self.config = config = checkpoint.config
        stored = checkpoint.tensors()
        is_packed = any(each.itemsize < 2 or not each.is_floating_point() for each in stored.values())
        if is_packed or config.mixture or config.length_limit:
            raise ValueError("this example runs only dense 16-bit models with full or sliding attention")
        self.tensors = {name: each.to(device, torch.bfloat16) for name, each in stored.items()}
        shape = (config.layers, 2, pages, PAGE_SIZE, config.kv_heads, config.head_size)
        self.cache = torch.empty(shape, dtype=torch.bfloat16, device=device)
        self.cos_sin = config.rotary.table(config.max_positions, config.head_size).to(device)

    def __call__(self, batch: dict[str, Tensor], max_q_len: int) -> Tensor:
        """The token that follows each request's last one."""
        config, eps, embedding = self.config, self.config.norm_eps, self.tensors["model.embed_tokens.weight"]
        x, starts = embedding[batch["tokens"]], batch["q_indptr"]
        for index, (k_cache, v_cache) in enumerate(self.cache):

            def weight(name: str, kind: str = "weight", index: int = index) -> Any:
                return self.tensors.get(f"model.layers.{index}.{name}.{kind}")

            def linear(name: str, x: Tensor, residual: Tensor | None = None) -> Tensor:
                return decodeops.gemv(weight(name), x, weight(name, "bias"), residual=residual)

            h = decodeops.rmsnorm(x, weight("input_layernorm"), eps)
            q, k, v = (linear(f"self_attn.{n}_proj", h).unflatten(1, (-1, config.head_size)) for n in "qkv")
            norms = {name: weight(f"self_attn.{name}") for name in ("q_norm", "k_norm")}  # Qwen3 has them
            places = batch["positions"], batch["slots"]
            decodeops.rope_append_kv(q, k_cache, v_cache, k, v, self.cos_sin, *places, norm_eps=eps, **norms)
            paged, window = (k_cache, v_cache, None, batch["table"]), config.window_of(index)
            out, _ = decodeops.gqa_paged_decode(
                q, *paged, seq_lens=batch["seq_lens"], q_indptr=starts, max_q_len=max_q_len, window=window
            )
            x = linear("self_attn.o_proj", out.flatten(1), residual=x)

            h = decodeops.rmsnorm(x, weight("post_attention_layernorm"), eps)
            gate_up = torch.cat([linear("mlp.gate_proj", h), linear("mlp.up_proj", h)], dim=1)
            x = linear("mlp.down_proj", decodeops.silu_and_mul(gate_up), residual=x)

        last = decodeops.rmsnorm(x[starts[1:] - 1], self.tensors["model.norm.weight"], eps)
        logits = decodeops.gemv(self.tensors.get("lm_head.weight", embedding), last, out_dtype=torch.float32)
        # With its own seed, and its length as the offset, a request's draws do not depend on the others.
        return decodeops.sample(logits, batch["seeds"], batch["seq_lens"], temperature=batch["temperatures"])


class Server:
    def __init__(
        self, checkpoint: models.Checkpoint, device: str, pages: int = 256, budget: int = 256
    ) -> None:
        """`budget` is the most tokens that a step may run, and so the most requests too."""
        self.model, self.device, self.budget = Model(checkpoint, pages, device), device, budget
        self.free_pages = list(range(pages))
        self.table_width = min(pages, checkpoint.config.max_positions // PAGE_SIZE)
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, dict[str, Tensor], Tensor]] = {}

    def serve(self, requests: Iterable[Request]) -> Iterator[Request]:
        """Yields each request as its answer ends."""
        waiting, running = deque(requests), list[Request]()
        if any(not r.prompt or r.max_new_tokens < 1 or pages_for(r) > self.table_width for r in waiting):
            raise ValueError(f"a request needs a prompt, and at most {self.table_width * PAGE_SIZE} tokens")
        while waiting or running:
            # A request gets all its pages at once, so none ever has to be evicted.
            while waiting and len(running) < self.budget and pages_for(waiting[0]) <= len(self.free_pages):
                running.append(request := waiting.popleft())
                request.pages = [self.free_pages.pop() for _ in range(pages_for(request))]
            self.step(running)
            for request in [each for each in running if each.answer]:
                is_end = request.answer[-1] in self.model.config.end_tokens
                if is_end or len(request.answer) == request.max_new_tokens:
                    running.remove(request)
                    self.free_pages += request.pages
                    yield request

    def step(self, running: list[Request]) -> None:
        chunks, room = {}, self.budget
        for request in running:  # The oldest come first, and so those that are decoding
            if chunk := request.uncached()[:room]:
                chunks[request], room = chunk, room - len(chunk)
        longest = max(map(len, chunks.values()))
        if longest == 1 and self.device != "cpu":
            tokens = self.replay(self.batch(chunks, size=1 << (len(chunks) - 1).bit_length()))
        else:
            tokens = self.model(self.batch(chunks, size=len(chunks)), longest)
        for (request, chunk), token in zip(chunks.items(), tokens.tolist(), strict=False):
            request.cached += len(chunk)
            if not request.uncached():  # Or else the prompt goes on, and the token means nothing
                request.answer.append(token)

    def batch(self, chunks: dict[Request, list[int]], size: int) -> dict[str, Tensor]:
        """It is padded to `size` with requests of one token, which has no slot and sees no key."""
        padding, width = size - len(chunks), self.table_width
        places = [(r, r.cached + i) for r, chunk in chunks.items() for i in range(len(chunk))]
        columns = {
            "tokens": [token for chunk in chunks.values() for token in chunk] + [0] * padding,
            "positions": [position for _, position in places] + [0] * padding,
            "slots": [r.pages[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for r, p in places]
            + [-1] * padding,
            "q_indptr": [0, *accumulate([*map(len, chunks.values())] + [1] * padding)],
            "seq_lens": [r.cached + len(chunk) for r, chunk in chunks.items()] + [0] * padding,
            "table": [r.pages + [0] * (width - len(r.pages)) for r in chunks] + [[0] * width] * padding,
            "seeds": [r.seed for r in chunks] + [0] * padding,
            "temperatures": [float(r.temperature) for r in chunks] + [0.0] * padding,
        }
        return {name: torch.tensor(values, device=self.device) for name, values in columns.items()}

    def replay(self, batch: dict[str, Tensor]) -> Tensor:
        """One graph serves all steps of a size, whatever their lengths and pages."""
        if (size := len(batch["tokens"])) not in self.graphs:
            self.model(batch, 1)  # Kernels cannot be loaded during a capture
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                self.graphs[size] = graph, batch, self.model(batch, 1)
        graph, inputs, tokens = self.graphs[size]
        for name, tensor in batch.items():
            inputs[name].copy_(tensor)
        graph.replay()
        return tokens


def pages_for(request: Request) -> int:
    return -(-(len(request.prompt) + request.max_new_tokens) // PAGE_SIZE)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Answers several prompts at once.")
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--temperature", type=float, default=0.0)
    args = parser.parse_args(argv)
    checkpoint = models.Checkpoint(args.model)
    tokenizer, texts = checkpoint.tokenizer(), {}
    for seed, text in enumerate(args.prompts):
        prompt = models.encode_prompt(tokenizer, text)
        texts[Request(prompt, args.max_new_tokens, args.temperature, seed)] = text
    for request in Server(checkpoint, "cuda" if torch.cuda.is_available() else "cpu").serve(texts):
        print(f"> {texts[request]}\n{tokenizer.decode(request.answer, skip_special_tokens=True)}\n")


if __name__ == "__main__":
    main()
