"""The cases, by family, with those that decide most of a model's time first."""

from benchmark.case import Family
from benchmark.cases import (
    attention,
    batched,
    conversion,
    experts,
    gated_delta,
    gpt_oss,
    indexer,
    latent,
    lightning,
    linear,
    moe,
    quantize8,
    sampling,
    small_ops,
    sparse,
    sparse_latent,
    transfer,
    trees,
)

FAMILIES = {
    "linear": Family("Linear layers", linear.SUITES),
    "attention": Family("Attention", attention.SUITES),
    "latent": Family("Latent attention", latent.SUITES),
    "experts": Family("Experts", [*experts.SUITES, *gpt_oss.SUITES]),
    "sampling": Family("Sampling", sampling.SUITES),
    "small-ops": Family("Norms, gates and RoPE", small_ops.SUITES),
    "conversion": Family("Quantisers", [*quantize8.SUITES, *conversion.SUITES]),
    "routing": Family("Routing", moe.SUITES),
    "batched": Family("Batches of matrices", batched.SUITES),
    "gated-delta": Family("Gated delta rule", gated_delta.SUITES),
    "sparse-latent": Family("Sparse latent attention", [*sparse_latent.SUITES, *indexer.SUITES]),
    "lightning": Family("Linear attention", lightning.SUITES),
    "trees": Family("Tree speculation", trees.SUITES),
    "transfer": Family("Cache transfers", transfer.SUITES),
    "sparse": Family("Sparse attention", sparse.SUITES),
}
