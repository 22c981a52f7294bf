"""What the tests of the engines' real servers share."""

from concurrent.futures import ThreadPoolExecutor

from benchmark.serving.server import SERVERS, side_by_side  # noqa: F401  For the tests

# Prompts outgrow the chunk, so prefills mix with decodes. Few batch sizes have a graph, so most are padded.
LIMITS = {"requests": 32, "length": 1024, "chunk": 256, "cache_tokens": 16384, "token_bytes": 23040}
GRAPHS = (1, 4, 16, 32)
EAGER = {
    "vllm": "--enforce-eager",
    "sglang": "--cuda-graph-backend-decode disabled --cuda-graph-backend-prefill disabled",
}
DRAFTS = '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}'


def from_clients(server, prompts, counts, clients, **options):
    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(lambda p, count: server.generate([p], count, **options)[0], prompts, counts))
