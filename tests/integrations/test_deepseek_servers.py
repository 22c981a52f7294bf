"""MLA, FP8 linear layers and experts in real vLLM and SGLang servers on a GPU, with a small random model."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from support import deepseek, engines
from support.servers import (
    DRAFTS,
    EAGER,
    GRAPHS,
    LIMITS,
    SERVERS,
    errors_from,
    from_clients,
    in_transformers,
    random_prompts,
    side_by_side,
)
from support.tensors import F32

pytestmark = pytest.mark.cuda

# Mean differences of a sampled token's log-probability, simulated in fp32. bf16 rounding moves it by 0.015,
# and the stock kernels' FP8 activations by up to 0.15. Losing one block of one matrix moves it by 0.2, one
# expert by 0.25, and a page of keys by 0.4.
BF16_NOISE, FP8_NOISE = 0.05, 0.2


class Setting(NamedTuple):
    engine: str
    weights: str | None = "fp8-blocks"
    flags: str = ""
    environment: dict | None = None
    has_stock: bool = False

    @property
    def is_deterministic(self):
        return bool(self.environment) or "deterministic" in self.flags


SETTINGS = {
    "vllm-fp8": Setting("vllm", has_stock=True),
    "vllm-bf16-drafts": Setting("vllm", None, f"--quantization decodeops --speculative-config '{DRAFTS}'"),
    "vllm-deterministic": Setting("vllm", environment={"VLLM_BATCH_INVARIANT": "1"}),
    "sglang-fp8": Setting("sglang", has_stock=True),
    "sglang-bf16": Setting("sglang", None, "--quantization decodeops"),
    "sglang-bf16-cache8": Setting("sglang", None, "--quantization decodeops --kv-cache-dtype fp8_e4m3"),
    "sglang-deterministic": Setting("sglang", flags="--enable-deterministic-inference"),
}


@pytest.fixture(scope="module", params=SETTINGS.values(), ids=SETTINGS)
def setting(request):
    engines.require_plugin(request.param.engine)
    return request.param


@pytest.fixture(scope="module")
def servers(setting, tmp_path_factory):
    """With the plugin, and perhaps without."""
    kind, folder = SERVERS[setting.engine], tmp_path_factory.mktemp("servers")
    model = deepseek.write_model(folder / "model", setting.weights)
    limits = kind.limits(**LIMITS | {"token_bytes": deepseek.CACHED_BYTES})
    flags = {"plugin": f"{limits} {kind.graphs(GRAPHS)} {setting.flags}"}
    if setting.has_stock:
        flags["stock"] = f"{limits} {EAGER[setting.engine]}"
    with side_by_side(
        kind(
            model,
            folder / name,
            own,
            plugin="flags" if name == "plugin" else None,
            environment=setting.environment,
        )
        for name, own in flags.items()
    ) as started:
        yield started


def test_log_probabilities_are_transformers(setting, servers, tmp_path, record_property):
    """The batches are small and all ours, so only a deterministic mode rounds activations to FP8."""
    from transformers import DeepseekV3ForCausalLM

    prompts = random_prompts("short", [1, 2, 3, 4, 5])
    answers = servers[0].generate(prompts, 100, temperature=1, logprobs=True)
    folder = deepseek.write_model(tmp_path, setting.weights, dequantized=True)
    model = DeepseekV3ForCausalLM.from_pretrained(folder, dtype=F32, experts_implementation="eager")
    errors = errors_from(in_transformers(model.cuda()), prompts, answers, record_property)
    rounds_to_fp8 = setting.is_deterministic or "--kv-cache-dtype fp8" in setting.flags
    assert errors.mean() < (FP8_NOISE if rounds_to_fp8 else BF16_NOISE)


def test_our_kernels_run(setting, servers, record_property):
    ours = servers[0]
    kernels = ours.kernels_of(lambda: ours.generate(random_prompts("profiled", [20]), 4))
    own = sorted(name for name in kernels if "decodeops::" in name)
    record_property("kernels", own)

    def ran(*parts):
        return any(part in name for part in parts for name in own)

    assert ran("decode_kernel"), kernels
    assert ran("few_rows_kernel", "many_rows_kernel"), kernels
    assert ran("gemv::Bytes", "gemv::WidenedBytes") == bool(setting.weights), kernels
    assert "fused_moe_kernel" not in kernels
    assert "decodeops leaves" not in ours.log.read_text()


def test_log_probabilities_are_the_stock_servers(setting, servers, record_property):
    """Long prompts take the engine's kernels, on the weights that ours read, and mix with decodes."""
    if not setting.has_stock:
        pytest.skip("has no stock server")
    ours, stock = servers
    prompts = random_prompts("long", [3, 16, 40, 65, 100, 300, 700])
    prompts += [prompts[-1][:160] + ending for ending in random_prompts("endings", [7, 20, 90])]
    with ThreadPoolExecutor() as pool:
        pool.submit(stock.score, prompts[-1], [3])  # It compiles its kernels meanwhile
        answers = from_clients(ours, prompts, range(40, 50), clients=7, temperature=1, logprobs=True)
    assert errors_from(stock.score, prompts, answers, record_property).mean() < FP8_NOISE


def test_a_deterministic_answer_ignores_the_batch(setting, servers):
    if not setting.is_deterministic:
        pytest.skip("not a deterministic mode")
    ours, prompts = servers[0], random_prompts("batched", range(10, 370, 30))
    together = ours.generate(prompts, 32, logprobs=True)
    assert together[::5] == from_clients(ours, prompts[::5], [32] * 3, clients=1, logprobs=True)
