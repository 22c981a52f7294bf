"""Random models in real servers on a GPU, with the switch on, against Transformers in fp32."""

import pytest

from support import engines, whole_steps
from support.servers import (
    LIMITS,
    SERVERS,
    SWITCH_GRAPHS,
    assert_a_batch_may_grow_and_shrink,
    errors_from,
    from_clients,
    in_transformers,
    random_prompts,
    side_by_side,
)

pytestmark = pytest.mark.cuda

# A bound on the mean difference of a sampled token's log-probability. The logits' deviation is 0.8.
NOISE = 0.08
MODELS = [("qwen3", "fp8-rows"), ("qwen3_moe", "compressed"), ("qwen3_moe", "fp8-rows")]
# These have no whole steps. By family: a line of the report, and a kernel of ours.
PARTS = {
    "qwen3_next": ("1 of 1 gated delta layers", "gated_delta"),
    "gpt_oss": ("2 of 2 layers of experts", "Mxfp4"),
}
MODELS += [(family, None) for family in PARTS]
HYBRID = {"vllm": "--gdn-prefill-backend triton", "sglang": "--max-mamba-cache-size 256"}
SETTINGS = [(engine, *model) for engine in SERVERS for model in MODELS]


@pytest.fixture(scope="module", params=SETTINGS, ids=lambda setting: "-".join(filter(None, setting)))
def served(request, tmp_path_factory):
    """The server, and its judge, and the family."""
    (engine, family, kind), folder = request.param, tmp_path_factory.mktemp("servers")
    engines.require_plugin(engine)
    checkpoint, server = whole_steps.write(family, kind, folder), SERVERS[engine]
    flags = f"{server.limits(**LIMITS)} {server.graphs(SWITCH_GRAPHS)}"
    flags += f" {HYBRID[engine]}" * (family == "qwen3_next")
    with side_by_side([server(checkpoint.folder, folder / "plugin", flags, plugin="switch")]) as (started,):
        yield started, in_transformers(checkpoint.model.cuda()), family


def test_everything_is_taken(served):
    server, _, family = served
    log, (line, kernel) = server.log.read_text(), PARTS.get(family, ("whole decode steps of", "layers::"))
    assert line in log and log.count("decodeops leaves") == (family in PARTS), log[-6000:]
    kernels = server.kernels_of(lambda: server.generate(random_prompts("one", [9]), 4))
    assert any("decodeops::" in name and kernel in name for name in kernels), kernels


def test_log_probabilities_are_the_judges(served, record_property):
    (server, judge, _), prompts = served, random_prompts("mixture", [1, 5, 17, 64, 300, 700])
    answers = from_clients(server, prompts, range(30, 36), clients=3, temperature=1, logprobs=True)
    assert errors_from(judge, prompts, answers, record_property).mean() < NOISE


def test_a_batch_that_grows_and_shrinks_keeps_its_answers(served, record_property):
    server, judge, family = served
    if family in PARTS:
        pytest.skip("the model has no whole steps")
    assert_a_batch_may_grow_and_shrink(
        server, judge, random_prompts("crowd", range(3, 31)), NOISE, record_property
    )
