"""Windows, chunks and sparse attention in real SGLang servers on a GPU: the plugin must change none."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support import engines, masked_models
from support.servers import (
    EAGER,
    GRAPHS,
    LIMITS,
    SERVERS,
    errors_from,
    from_clients,
    in_transformers,
    random_prompts,
    scores_of,
    side_by_side,
)

pytestmark = pytest.mark.cuda


@pytest.fixture(scope="module", params=masked_models.MODELS)
def kind(request):
    engines.require_plugin("sglang")
    return request.param


@pytest.fixture(scope="module")
def servers(kind, tmp_path_factory):
    """With the plugin, and without. The stock one only scores prompts, so it needs no graphs."""
    sglang, folder = SERVERS["sglang"], tmp_path_factory.mktemp("servers")
    model = masked_models.write(masked_models.MODELS[kind], folder / "model")
    limits = sglang.limits(**LIMITS | {"length": 8192, "chunk": 2048})
    flags = {"plugin": sglang.graphs(GRAPHS), "stock": EAGER["sglang"]}
    with side_by_side(
        sglang(model, folder / name, f"{limits} {own}", plugin="flags" if name == "plugin" else None)
        for name, own in flags.items()
    ) as pair:
        yield pair


@pytest.fixture(scope="module")
def texts(kind, servers):
    """Prompts, and the plugin's answers. Some cross the window, the chunk or the top-k while decoding."""
    (ours, stock), prompts = servers, random_prompts(kind, masked_models.MODELS[kind].lengths)
    with ThreadPoolExecutor() as pool:
        pool.submit(stock.score, prompts[-1], [3])  # It compiles its kernels meanwhile
        counts = range(70, 70 + len(prompts))
        return prompts, from_clients(ours, prompts, counts, len(prompts), temperature=1, logprobs=True)


def test_log_probabilities_are_the_stock_servers(kind, servers, texts, record_property):
    assert errors_from(servers[1].score, *texts, record_property).mean() < masked_models.MODELS[kind].noise


def test_the_bound_catches_the_fault(kind, servers, texts, record_property):
    """Transformers computes the model as it should be, and with a key too few, no chunks or all keys."""
    model, stock = masked_models.MODELS[kind], scores_of(servers[1].score, *texts)
    sound, faulty = (
        (scores_of(in_transformers(masked_models.build(model, has_fault).cuda()), *texts) - stock)
        .abs()
        .mean()
        for has_fault in (False, True)
    )
    record_property("Transformers", f"mean error {sound:.4f}, and with the fault {faulty:.4f}")
    assert faulty > 3 * model.noise and faulty > 2 * sound


def test_the_kernels_are_ours_unless_attention_is_sparse(kind, servers, texts, record_property):
    ours, prompt = servers[0], texts[0][-1]
    kernels = ours.kernels_of(lambda: ours.generate([prompt], 4))
    own = sorted(name for name in kernels if "decodeops::" in name)
    record_property("kernels", sorted(name.partition("<")[0] for name in kernels))
    lines = [line for line in ours.log.read_text().splitlines() if "decodeops leaves" in line]
    if kind == "sparse":
        assert not own and any("paged_mqa_logits" in name for name in kernels), kernels  # The indexer's
        assert ["the back end DeepseekSparseAttnBackend" in line for line in lines] == [True]
    else:
        assert any("decode_kernel" in name for name in own), kernels
        assert lines == []
