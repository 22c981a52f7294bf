"""vLLM's decode step with Marlin, on dummy weights. Written for vLLM 0.26.0."""

import importlib
import json
import os
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmark.step import workload
from benchmark.step.results import Record, Started, Step

# vLLM reads these while it is imported, so the imports below come late.
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # A greedy INT4 step uses neither of these, and they would compile kernels.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
}
QUANTIZATION = {
    "quant_method": "gptq",
    "bits": 4,
    "group_size": workload.GROUP_SIZE,
    "sym": True,
    "desc_act": False,
    # Without this list vLLM looks for packed tensors in the checkpoint, finds none, and keeps bf16.
    "modules_in_block_to_quantize": [
        *(f"self_attn.{name}_proj" for name in "qkvo"),
        *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
    ],
}
MEMORY_SHARE = 0.1  # Only what must be free at the start, since the cache's size is given


def _engine_options(shape: str, batches: Sequence[int], folder: str) -> dict[str, Any]:
    from vllm import ModelRegistry

    config: dict[str, Any] = workload.SHAPES[shape] | {
        "dtype": "bfloat16",
        "max_position_embeddings": workload.MAX_LENGTH,
        "quantization_config": QUANTIZATION,
    }
    Path(folder, "config.json").write_text(json.dumps(config))
    # Given the class itself, the registry need not import vLLM again in a subprocess to inspect it.
    (architecture,) = config["architectures"]
    module = importlib.import_module(f"vllm.model_executor.models.{config['model_type']}")
    ModelRegistry.register_model(architecture, getattr(module, architecture))

    kv_width = config["hidden_size"] // config["num_attention_heads"] * config["num_key_value_heads"]
    token_bytes = config["num_hidden_layers"] * 2 * kv_width * 2  # K and V, in bf16
    return {
        "model": folder,
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "linear_backend": "marlin",
        "attention_backend": "FLASH_ATTN",
        "compilation_config": {"cudagraph_capture_sizes": sorted(batches)},
        "max_model_len": workload.MAX_LENGTH,
        "max_num_seqs": max(batches),
        "max_num_batched_tokens": max(batches) * workload.MAX_LENGTH,  # So that all rows start in one step
        "enable_prefix_caching": False,
        "kv_cache_memory_bytes": (max(batches) + 1) * workload.MAX_LENGTH * token_bytes,
        "gpu_memory_utilization": MEMORY_SHARE,
    }


def _inspect(model: Any) -> dict[str, Any]:
    """What was loaded. It refuses a model that is not the one to compare with."""
    from vllm.model_executor.layers.linear import LinearBase

    layers = [layer for layer in model.modules() if isinstance(layer, LinearBase)]
    methods = [layer.quant_method for layer in layers]
    kernels = Counter(type(getattr(method, "kernel", method)).__name__ for method in methods)
    if set(kernels) != {"MarlinLinearKernel"}:
        raise RuntimeError(f"every linear layer must run on Marlin, got {dict(kernels)}")
    weights = sum(layer.input_size * layer.output_size for layer in layers)
    return {
        "linear_kernels": dict(kernels),
        "bits_per_weight": 8 * sum(layer.qweight.nbytes for layer in layers) / weights,
        "head_dtype": str(model.lm_head.weight.dtype),
        "flash_attention_version": model.model.layers[0].self_attn.attn.impl.vllm_flash_attn_version,
    }


def _settings(config: Any) -> dict[str, Any]:
    return {
        "compilation": config.compilation_config.mode.name,
        "cuda_graphs": config.compilation_config.cudagraph_mode.name,
        "async_scheduling": config.scheduler_config.async_scheduling,
    }


def _seconds(engine: Any, prompts: list[list[int]], new_tokens: int) -> float:
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
    started = time.perf_counter()
    answers = engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False)
    seconds = time.perf_counter() - started
    if (lengths := {len(answer.outputs[0].token_ids) for answer in answers}) != {new_tokens}:
        raise RuntimeError(f"every row must get {new_tokens} tokens, got {lengths}")
    return seconds


def _step_milliseconds(engine: Any, prompts: list[list[int]]) -> float:
    """A whole generation, less one that stops before the timed steps."""
    short, whole = (
        statistics.median(_seconds(engine, prompts, new_tokens) for _ in range(workload.REPEATS))
        for new_tokens in (workload.UNTIMED_TOKENS, workload.NEW_TOKENS)
    )
    return 1000 * (whole - short) / workload.TIMED_STEPS


def run(shape: str, batches: Sequence[int]) -> Iterator[Record]:
    os.environ.update(ENVIRONMENT)
    import torch
    import vllm

    with tempfile.TemporaryDirectory() as folder:
        engine = vllm.LLM(**_engine_options(shape, batches, folder))
        setup = engine.apply_model(_inspect)[0] | _settings(engine.llm_engine.vllm_config)
        prompts = {batch: workload.random_prompts(shape, batch) for batch in batches}
        for batch in batches:
            _seconds(engine, prompts[batch], workload.UNTIMED_TOKENS + 1)
        torch.cuda.synchronize()
        yield Started("vllm", vllm.__version__, torch.cuda.get_device_name(), setup)

        for batch in batches:
            yield Step(shape, batch, "vllm", _step_milliseconds(engine, prompts[batch]))
