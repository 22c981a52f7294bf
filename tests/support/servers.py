"""What the tests of the engines' real servers share."""

from concurrent.futures import ThreadPoolExecutor

import torch

from benchmark.serving.server import SERVERS, side_by_side  # noqa: F401  For the tests
from support.deepseek import VOCABULARY
from support.tensors import Random

# Prompts outgrow the chunk, so prefills mix with decodes. Few batch sizes have a graph, so most are padded.
LIMITS = {"requests": 32, "length": 1024, "chunk": 256, "cache_tokens": 16384, "token_bytes": 23040}
GRAPHS = (1, 4, 16, 32)
SWITCH_GRAPHS = (1, 4, 8, 16, 32)  # With the persistent kernel's largest batch
EAGER = {
    "vllm": "--enforce-eager",
    "sglang": "--cuda-graph-backend-decode disabled --cuda-graph-backend-prefill disabled",
}
DRAFTS = '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}'
# The model drafts for itself. A draft model keeps SGLang's kernels, so ours can appear only by verifying.
_SELF_DRAFTS = (
    "--speculative-algorithm STANDALONE --speculative-draft-model-path {model} --speculative-num-steps 3 "
    "--speculative-attention-mode decode"
)
DRAFT_CHAINS = f"{_SELF_DRAFTS} --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"
DRAFT_TREES = f"{_SELF_DRAFTS} --speculative-eagle-topk 2 --speculative-num-draft-tokens 6"


def from_clients(server, prompts, counts, clients, **options):
    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(lambda p, count: server.generate([p], count, **options)[0], prompts, counts))


def random_prompts(seed, lengths):
    return [Random((seed, n)).integers((n,), 3, VOCABULARY).tolist() for n in lengths]


def in_transformers(model):
    """A function like a server's `score`, for a model of Transformers."""

    @torch.no_grad()
    def score(prompt, tokens):
        ids = torch.tensor([prompt + tokens], device=model.device)
        logits = model(ids, use_cache=False).logits[0, len(prompt) - 1 : -1]
        return logits.log_softmax(dim=1)[range(len(logits)), tokens].tolist()

    return score


def scores_of(score, prompts, answers):
    """Scoring one server's tokens, rather than sampling again, keeps both sides on one text."""
    pairs = zip(prompts, answers, strict=True)
    return torch.tensor([x for prompt, answer in pairs for x in score(prompt, answer.tokens)])


def logprobs_of(answers):
    return torch.tensor([x for answer in answers for x in answer.logprobs])


def errors_from(score, prompts, answers, record_property, name="log-probabilities"):
    errors = (logprobs_of(answers) - scores_of(score, prompts, answers)).abs()
    record_property(name, f"mean error {errors.mean():.4f}, largest {errors.max():.3f}")
    return errors


def assert_a_batch_may_grow_and_shrink(server, judge, prompts, noise, record_property):
    """One long answer runs alone, then beside a crowd that thins out, twice over, and then alone again."""
    first, *others = prompts
    counts, answers = [120 + 3 * index for index in range(len(others))], []

    def work():
        with ThreadPoolExecutor(1) as pool:
            long = pool.submit(server.generate, [first], 600, temperature=1, logprobs=True)
            for crowd in (slice(0, len(others) // 2), slice(len(others) // 2, None)):
                answers.extend(
                    from_clients(
                        server, others[crowd], counts[crowd], len(others), temperature=1, logprobs=True
                    )
                )
        answers.insert(0, *long.result())

    kernels = [name for name in server.kernels_of(work) if "decodeops::" in name]
    errors = errors_from(judge, prompts, answers, record_property, "growing and shrinking")
    assert errors.mean() < noise and max(each.mean() for each in errors.split([600, *counts])) < 3 * noise
    # Only whole steps run either, on the two sides of the limit.
    assert any("layers::" in name for name in kernels) and any("rope::" in name for name in kernels), kernels
