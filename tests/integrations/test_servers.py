"""SmolLM2 in real vLLM and SGLang servers on a GPU, started by the docs' commands, beside stock ones."""

import functools
import os
import random
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from support import engines, lost_page
from support.backends import ROOT
from support.models import REAL_MODEL
from support.servers import (
    DRAFT_CHAINS,
    DRAFT_TREES,
    DRAFTS,
    EAGER,
    GRAPHS,
    LIMITS,
    SERVERS,
    SWITCH_GRAPHS,
    assert_a_batch_may_grow_and_shrink,
    errors_from,
    from_clients,
    in_transformers,
    logprobs_of,
    scores_of,
    side_by_side,
)
from support.tensors import F32, Random

pytestmark = pytest.mark.cuda

# Mean differences of a sampled token's log-probability. Simulated in fp32, bf16 rounding alone moves it by
# 0.03 in each of the two servers, and FlashAttention's FP8 queries by 0.16. Hiding a token's own key moves it
# by 0.5, but hiding one page of keys only by 0.14.
BF16_NOISE, FP8_NOISE = 0.08, 0.2
# So each page is also tested by the tokens that the model copies from it. Losing it moves those by about 9.
COPYING_NOISE = 1.0


class Setting(NamedTuple):
    engine: str
    flags: str = ""
    weights: str | None = None
    is_stock_dequantized: bool = False  # Where the engine's 4-bit kernel cannot run this checkpoint exactly
    environment: dict | None = None
    has_stock: bool = True  # Or else Transformers in fp32 is the judge
    plugin: str = "flags"

    @property
    def has_fp8_cache(self):
        return "--kv-cache-dtype fp8" in self.flags


# So that FlashInfer compiles one module and not three.
ONE_MODULE = {"SGLANG_FLASHINFER_USE_PAGED": "1", "SGLANG_FLASHINFER_USE_TENSOR_CORE": "true"}
FLASHINFER, TRITON = "--attention-backend flashinfer", "--attention-backend triton"
SWITCHED = functools.partial(Setting, plugin="switch")
SETTINGS = {
    "vllm-switch-bf16": SWITCHED("vllm", has_stock=False),
    "vllm-switch-gptq": SWITCHED("vllm", "", "gptq", True),
    "vllm-switch-drafts": SWITCHED("vllm", f"--speculative-config '{DRAFTS}'", has_stock=False),
    "vllm-switch-eager": SWITCHED("vllm", EAGER["vllm"], has_stock=False),
    "sglang-switch-bf16": SWITCHED("sglang", "--page-size 16", has_stock=False),
    "sglang-switch-gptq": SWITCHED("sglang", "", "gptq", True),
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
    "sglang-fp8": Setting("sglang", "--kv-cache-dtype fp8_e4m3 --page-size 16"),
    "sglang-chains": Setting("sglang", DRAFT_CHAINS, has_stock=False),
    "sglang-trees": Setting("sglang", f"--attention-backend fa3 {DRAFT_TREES}", has_stock=False),
    "sglang-triton": Setting("sglang", TRITON, has_stock=False),
    "sglang-triton-trees": Setting("sglang", f"{TRITON} {DRAFT_TREES}", has_stock=False),
    "sglang-flashinfer": Setting("sglang", FLASHINFER, environment=ONE_MODULE, has_stock=False),
    "sglang-flashinfer-trees": Setting(
        "sglang", f"{FLASHINFER} {DRAFT_TREES}", environment=ONE_MODULE, has_stock=False
    ),
    "sglang-compressed": Setting("sglang", "", "compressed-asymmetric", True),
    "sglang-gptq": Setting("sglang", "", "gptq", True),  # Its Marlin needs K to be a multiple of 128
    "sglang-deterministic": Setting("sglang", "--enable-deterministic-inference", "gptq", True),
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
    """By name: with the plugin, without it, and with a planted fault. Only the first needs graphs."""
    kind, folder = SERVERS[setting.engine], tmp_path_factory.mktemp("servers")
    graphs = kind.graphs(SWITCH_GRAPHS if setting.plugin == "switch" else GRAPHS)
    flags = f"{kind.limits(**LIMITS)} {graphs} {setting.flags}".replace("{model}", str(source))

    def start(name):
        model, dequantized = source, name == "stock" and setting.is_stock_dequantized
        if setting.weights:
            model = engines.write_model(setting.weights, source, folder / f"{name}-model", dequantized)
        own = flags if name == "plugin" else f"{flags} {EAGER[setting.engine]}"
        environment = dict(setting.environment or {})
        if name == "faulty":
            paths = [str(lost_page.install(folder / "fault")), *os.environ.get("PYTHONPATH", "").split(":")]
            environment["PYTHONPATH"] = ":".join(filter(None, paths))
        return kind(
            model,
            folder / name,
            own,
            plugin=None if name == "stock" else setting.plugin,
            environment=environment,
        )

    names = ["plugin"] + ["stock"] * setting.has_stock + ["faulty"] * setting.has_fp8_cache
    with side_by_side(map(start, names)) as started:
        yield dict(zip(names, started, strict=True))


@pytest.fixture(scope="module")
def judge(setting, servers, source):
    if setting.has_stock:
        return servers["stock"].score
    from transformers import AutoModelForCausalLM

    return in_transformers(AutoModelForCausalLM.from_pretrained(source, dtype=F32).cuda())


@pytest.fixture(scope="module")
def text(source):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(source / "tokenizer.json")).encode((ROOT / "LICENSE").read_text()).ids


def test_log_probabilities_are_the_judges(setting, servers, judge, text, record_property):
    ours = servers["plugin"]
    prompts = [text[200 * i : 200 * i + length] for i, length in enumerate([1, 5, 17, 64, 100, 300, 700])]
    prompts += [text[:160] + text[90 * i : 93 * i] for i in range(2, 16)]  # These share a prefix
    answers = from_clients(
        ours, prompts, range(30, 30 + len(prompts)), clients=11, temperature=1, logprobs=True
    )
    errors = errors_from(judge, prompts, answers, record_property)
    assert errors.mean() < (FP8_NOISE if setting.has_fp8_cache else BF16_NOISE)


def copying_errors(server, judge):
    """For each of 8 pages of random words: the mean error of decoded tokens that repeat words in it."""
    words = (Random("words").permutation(9000)[: 8 * lost_page.KEYS] + 1000).tolist()
    prompts = [words + words[:repeated] for repeated in range(0, len(words), 2)]
    answers = server.generate(prompts, 2, logprobs=True)
    errors = (logprobs_of(answers) - scores_of(judge, prompts, answers)).abs()
    return errors[1::2].view(8, -1).mean(dim=1)  # Each first token is the prefill's


def test_every_page_is_read(servers, judge, record_property):
    errors = copying_errors(servers["plugin"], judge)
    record_property("copying", f"mean error {errors.max():.3f} in the worst page")
    assert errors.max() < COPYING_NOISE


def test_a_lost_page_is_caught(setting, servers, judge, record_property):
    if not setting.has_fp8_cache:
        pytest.skip("the fault is planted where the noise is largest")
    error = copying_errors(servers["faulty"], judge)[lost_page.FIRST_KEY // lost_page.KEYS]
    record_property("copying", f"mean error {error:.3f} in the lost page")
    assert error > 3 * COPYING_NOISE


def test_our_kernels_run(setting, servers, text, record_property):
    ours = servers["plugin"]
    kernels = ours.kernels_of(lambda: ours.generate([text[:20]], 4))
    own = sorted(name for name in kernels if "decodeops::" in name)
    record_property("kernels", f"{len(own)} of {len(kernels)} are ours")
    is_switched = setting.plugin == "switch"
    assert any(("layers::" if is_switched else "decode_kernel") in name for name in own), kernels
    assert any("gemv" in name for name in own) == bool(setting.weights or is_switched), kernels
    assert ("121 of 121 linear layers" in ours.log.read_text()) == is_switched
    assert not [name for name in kernels if "marlin" in name.lower() or "machete" in name.lower()]
    assert "decodeops leaves" not in ours.log.read_text()


def test_a_batch_that_grows_and_shrinks_keeps_its_answers(setting, servers, judge, text, record_property):
    if setting.plugin != "switch":
        pytest.skip("only the switch has whole steps")
    prompts = [text[60 * i : 63 * i + 5] for i in range(28)]
    assert_a_batch_may_grow_and_shrink(servers["plugin"], judge, prompts, BF16_NOISE, record_property)


def test_a_deterministic_answer_ignores_the_batch(setting, servers, text):
    if not ("VLLM_BATCH_INVARIANT" in (setting.environment or {}) or "deterministic" in setting.flags):
        pytest.skip("not a deterministic mode")
    ours = servers["plugin"]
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
    ours, draw = servers["plugin"], random.Random(0)

    def serve(requests):
        prompts = [text[start : start + draw.randint(1, 64)] for start in draw.sample(range(2000), requests)]
        counts = [draw.randint(1, 32) for _ in prompts]
        assert [len(answer.tokens) for answer in from_clients(ours, prompts, counts, requests)] == counts
        return mebibytes(ours)

    before, after = serve(500), serve(500)  # The first ones fill the allocators
    record_property("MiB on the host and the GPU", f"{before} before, {after} after")
    assert all(late - early < 64 for early, late in zip(before, after, strict=True))
    assert "Traceback" not in ours.log.read_text().partition("startup complete")[2]
