"""Every sweep, and the ops that have none."""

from benchmark.sweep import attention, layers, products, sampling, sparse_latent

SWEEPS = [*products.SWEEPS, *attention.SWEEPS, *sparse_latent.SWEEPS, *sampling.SWEEPS, *layers.SWEEPS]

_OUT_FORMS = (
    "flash_decode",
    "gqa_paged_decode",
    "mla_paged_decode",
    "sparse_attention",
    "merge_state",
    "build_tree",
)
NOT_SWEPT = {
    "all_reduce": "It needs a GPU for each rank, and benchmark.all_reduce times its sizes",
    "decoder_layers": "benchmark.step times it within whole models, and beside the separate kernels",
    **{f"{op}_out": f"It launches the kernels of {op}" for op in _OUT_FORMS},
}
