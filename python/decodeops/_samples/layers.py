"""A sample for whole decoder layers."""

import torch
from torch import Tensor

from decodeops._samples import Arguments


def samples() -> dict[str, Arguments]:
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int, size: float = 0.5) -> Tensor:
        return (size * torch.randn(shape, generator=generator)).half()

    layers, hidden, head_size = 2, 256, 64
    shapes = [(6 * head_size, hidden), (hidden, 4 * head_size), (512, hidden), (hidden, 256)] * layers
    angles = torch.arange(48.0).outer(0.8 ** torch.arange(head_size // 2))
    return {
        "decoder_layers": {
            "x": normal(2, hidden),
            "k_caches": [normal(5, 16, 1, head_size) for _ in range(layers)],
            "v_caches": [normal(5, 16, 1, head_size) for _ in range(layers)],
            "norms": [normal(hidden) for _ in range(2 * layers)],
            "weights": [normal(*shape, size=0.05) for shape in shapes],
            **{name: [] for name in ("scales", "zeros", "alphas", "biases", "head_norms", "cache_scales")},
            "cos_sin": torch.cat([angles.cos(), angles.sin()], dim=1),
            "positions": torch.tensor([40, 17]),
            "slots": torch.tensor([24, 33]),
            "kv_indptr": torch.tensor([0, 3, 5]),
            "kv_indices": torch.tensor([4, 0, 1, 3, 2]),
            "seq_lens": torch.tensor([41, 18]),
        }
    }
