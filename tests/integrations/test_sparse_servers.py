"""A small random DeepSeek-V3.2 in real servers on Hopper, with the switch on.

The judge is the same server's prefill, whose indexer and attention are the engine's own kernels.
"""

import pytest

from support import engines, masked_models
from support.servers import (
    LIMITS,
    SERVERS,
    errors_from,
    from_clients,
    in_transformers,
    logprobs_of,
    random_prompts,
    scores_of,
    side_by_side,
)

pytestmark = pytest.mark.cuda

MODEL = masked_models.MODELS["sparse"]
PACKED = {"vllm": "--kv-cache-dtype fp8_ds_mla"}
SETTINGS = [(engine, cache) for engine in PACKED for cache in ("bf16", "fp8")]


@pytest.fixture(scope="module", params=SETTINGS, ids="-".join)
def server(request, tmp_path_factory):
    (engine, cache), folder = request.param, tmp_path_factory.mktemp("servers")
    engines.require_plugin(engine)
    kind, model = SERVERS[engine], masked_models.write(MODEL, folder / "model")
    flags = f"{kind.limits(**LIMITS | {'length': 8192, 'chunk': 2048})} {kind.graphs([1, 4])}"
    flags += " --tokenizer-mode hf" * (engine == "vllm")  # And not DeepSeek's own
    flags += f" {PACKED[engine]}" * (cache == "fp8")
    with side_by_side([kind(model, folder / "plugin", flags, plugin="switch")]) as (started,):
        yield started


@pytest.fixture(scope="module")
def texts(server):
    """Prompts and answers, of which one crosses the top-k while it is decoded."""
    prompts = random_prompts("sparse", MODEL.lengths)
    counts = range(70, 70 + len(prompts))
    return prompts, from_clients(server, prompts, counts, len(prompts), temperature=1, logprobs=True)


def test_log_probabilities_are_the_prefills(server, texts, record_property):
    assert errors_from(server.score, *texts, record_property).mean() < MODEL.noise


def test_decodes_run_on_our_kernels(server, texts, record_property):
    log = server.log.read_text()
    assert "2 of 2 attention layers" in log and "2 of 2 indexers" in log, log[-6000:]
    kernels = server.kernels_of(lambda: server.generate([texts[0][-1]], 4))
    own = sorted({name.partition("<")[0] for name in kernels if "decodeops::" in name})
    record_property("kernels", own)
    assert all(
        any(part in name for name in own) for part in ("indexer_logits", "topk_indices", "decode_kernel")
    ), kernels
    assert not any("paged_mqa_logits<" in name for name in kernels), kernels


def test_the_answers_are_not_those_of_dense_attention(texts, record_property):
    sparse, dense = (
        (
            scores_of(in_transformers(masked_models.build(MODEL, has_fault).cuda()), *texts)
            - logprobs_of(texts[1])
        )
        .abs()
        .mean()
        for has_fault in (False, True)
    )
    record_property("Transformers", f"mean error {sparse:.4f}, and with all keys {dense:.4f}")
    assert dense > 3 * MODEL.noise and dense > 2 * sparse
