"""SmolLM2 in real vLLM and SGLang servers on a GPU, started by the docs' commands, beside stock ones."""

import os
import random
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from support import engines
from support.backends import ROOT
from support.models import REAL_MODEL
from support.servers import DRAFTS, EAGER, GRAPHS, LIMITS, SERVERS, from_clients, side_by_side

pytestmark = pytest.mark.cuda

# Mean differences of a sampled token's log-probability. Simulated in fp32, bf16 rounding alone moves it by
# 0.03 in each of the two servers, and FlashAttention's FP8 queries by 0.16. Hiding one page of keys moves
# it by 0.14, and hiding a token's own key by 0.5.
BF16_NOISE, FP8_NOISE = 0.08, 0.3


class Setting(NamedTuple):
    engine: str
    flags: str = ""
    weights: str | None = None
    is_stock_dequantized: bool = False  # Where the engine's 4-bit kernel cannot run this checkpoint exactly
    environment: dict | None = None


# The model drafts for itself, on the Triton kernels. So ours can appear only by verifying.
DRAFT_TREES = (
    "--speculative-algorithm STANDALONE --speculative-draft-model-path {model} --speculative-num-steps 3 "
    "--speculative-eagle-topk 2 --speculative-num-draft-tokens 6 "
    "--speculative-draft-attention-backend triton --speculative-attention-mode decode"
)
SETTINGS = {
    "vllm-eager": Setting("vllm", EAGER["vllm"]),
    "vllm-graphs": Setting("vllm"),
    "vllm-fp8": Setting("vllm", "--kv-cache-dtype fp8"),
    "vllm-drafts": Setting("vllm", f"--speculative-config '{DRAFTS}'"),
    "vllm-gptq": Setting("vllm", "--linear-backend marlin", "gptq"),
    "vllm-awq": Setting("vllm", "", "awq", True),
    "vllm-nvfp4": Setting("vllm", "", "compressed-nvfp4", True),  # vLLM gives q, k and v one global scale
    "vllm-deterministic": Setting("vllm", "", "gptq", True, {"VLLM_BATCH_INVARIANT": "1"}),
    "sglang-eager": Setting("sglang", EAGER["sglang"]),
    "sglang-graphs": Setting("sglang"),
    "sglang-fp8": Setting("sglang", "--kv-cache-dtype fp8_e4m3"),
    "sglang-drafts": Setting("sglang", DRAFT_TREES),
    "sglang-compressed": Setting("sglang", "", "compressed-asymmetric", True),
    "sglang-gptq": Setting("sglang", "", "gptq", True),  # Its Marlin needs K to be a multiple of 128
    # At head size 64, SGLang's own prefill rounds differently when all but a token of the prompt is cached.
    "sglang-deterministic": Setting(
        "sglang", "--enable-deterministic-inference --disable-radix-cache", "gptq", True
    ),
}


@pytest.fixture(scope="module", params=SETTINGS.values(), ids=SETTINGS)
def setting(request):
    engines.require_plugin(request.param.engine)
    return request.param


@pytest.fixture(scope="module")
def source(setting):
    """DECODEOPS_TEST_MODEL may name a folder that holds the model."""
    if folder := os.environ.get("DECODEOPS_TEST_MODEL"):
        return Path(folder)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(REAL_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


@pytest.fixture(scope="module")
def servers(setting, source, tmp_path_factory):
    """With the plugin, and without. The stock one only scores prompts, so it needs no graphs."""
    kind, folder = SERVERS[setting.engine], tmp_path_factory.mktemp("servers")
    flags = f"{kind.limits(**LIMITS)} {kind.graphs(GRAPHS)} {setting.flags}".replace("{model}", str(source))

    def start(name):
        model, dequantized = source, name == "stock" and setting.is_stock_dequantized
        if setting.weights:
            model = engines.write_model(setting.weights, source, folder / f"{name}-model", dequantized)
        own = flags if name == "plugin" else f"{flags} {EAGER[setting.engine]}"
        return kind(model, folder / name, own, plugin=name == "plugin", environment=setting.environment)

    with side_by_side(map(start, ("plugin", "stock"))) as pair:
        yield pair


@pytest.fixture(scope="module")
def text(source):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(source / "tokenizer.json")).encode((ROOT / "LICENSE").read_text()).ids


def test_log_probabilities_are_the_stock_servers(setting, servers, text, record_property):
    ours, stock = servers
    prompts = [text[200 * i : 200 * i + length] for i, length in enumerate([1, 5, 17, 64, 100, 300, 700])]
    prompts += [text[:160] + text[90 * i : 93 * i] for i in range(2, 16)]  # These share a prefix
    answers = from_clients(
        ours, prompts, range(30, 30 + len(prompts)), clients=11, temperature=1, logprobs=True
    )

    # Scoring our tokens, rather than sampling again, keeps the two servers on one text.
    expected = [x for p, answer in zip(prompts, answers, strict=True) for x in stock.score(p, answer.tokens)]
    errors = (torch.tensor([x for answer in answers for x in answer.logprobs]) - torch.tensor(expected)).abs()
    record_property("log-probabilities", f"mean error {errors.mean():.4f}, largest {errors.max():.3f}")
    assert errors.mean() < (FP8_NOISE if "fp8" in setting.flags else BF16_NOISE)


def test_our_kernels_run(setting, servers, text, record_property):
    ours, _ = servers
    kernels = ours.kernels_of(lambda: ours.generate([text[:20]], 4))
    own = sorted(name for name in kernels if "decodeops::" in name)
    record_property("kernels", f"{len(own)} of {len(kernels)} are ours")
    assert any("decode_kernel" in name for name in own), kernels
    assert any("gemv" in name for name in own) == bool(setting.weights), kernels
    assert not [name for name in kernels if "marlin" in name.lower() or "machete" in name.lower()]
    assert "decodeops leaves" not in ours.log.read_text()


def test_a_deterministic_answer_ignores_the_batch(setting, servers, text):
    if not (setting.environment or "deterministic" in setting.flags):
        pytest.skip("not a deterministic mode")
    ours, _ = servers
    prompts = [text[100 * i : 130 * i + 40] for i in range(12)]
    together = ours.generate(prompts, 64, logprobs=True)
    assert together[::5] == from_clients(ours, prompts[::5], [64] * 3, clients=1, logprobs=True)


def mebibytes(server):
    """On the host and on the GPU. The driver of some virtual machines reports none of the latter."""
    import psutil

    root = psutil.Process(server.process.pid)
    processes = {process.pid: process for process in [root, *root.children(recursive=True)]}
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    rows = [line.split(", ") for line in subprocess.check_output(query, text=True).splitlines()]
    on_gpu = sum(int(used) for pid, used in rows if int(pid) in processes and used.isdecimal())
    return sum(process.memory_info().rss for process in processes.values()) >> 20, on_gpu


def test_500_requests_leave_memory_flat(servers, text, record_property):
    ours, draw = servers[0], random.Random(0)

    def serve(requests):
        prompts = [text[start : start + draw.randint(1, 64)] for start in draw.sample(range(2000), requests)]
        counts = [draw.randint(1, 32) for _ in prompts]
        assert [len(answer.tokens) for answer in from_clients(ours, prompts, counts, clients=64)] == counts
        return mebibytes(ours)

    before, after = serve(128), serve(500)  # The first ones fill the allocators
    record_property("MiB on the host and the GPU", f"{before} before, {after} after")
    assert all(late - early < 64 for early, late in zip(before, after, strict=True))
    assert "Traceback" not in ours.log.read_text().partition("startup complete")[2]
