"""Random calls of decoder_layers."""

from cases import attention_inputs, layers
from support.tensors import BF16, E4M3, F16


def decoder_layers(draw):
    requests = draw.size(5)
    q_lens = [draw.size(3) for _ in range(requests)] if draw.flag() else None
    lengths = [new + draw.size(100 * draw.wide, least=0) for new in q_lens or [0] * requests]
    kv_heads, head_size = draw.size(2), draw.choice((32, 64, 96, 128))
    mixture = {"experts": draw.size(32, 16), "top_k": draw.size(3), "renormalize": draw.flag()}
    return layers.layers(
        draw.tensors,
        lengths,
        draw.size(2 if draw.wide == 1 else 5),
        hidden=draw.size(64 * draw.wide + 128, draw.choice((32, 128))),
        inner=draw.size(128 * draw.wide + 128, draw.choice((32, 128))),
        heads=(kv_heads * draw.size(9 if head_size < 96 else 4), kv_heads),
        head_size=head_size,
        dtype=draw.choice((F16, F16, BF16)),
        kinds=draw.choices(layers.FORMATS, k=draw.choice((1, 4))),
        q_lens=q_lens,
        cache=draw.choice((None, None, E4M3)),
        cache_scales=draw.choice((None, "tensor", "head")),
        table=draw.choice(("block", "flat")),
        page_size=draw.size(40),
        layout=draw.choice(attention_inputs.LAYOUTS),
        group_size=draw.choice((32, 128, 128, 256)),
        gate_layout=draw.choice((None, "stacked", "interleaved")),
        **draw.flags("bias", "head_norms"),
        **draw.some(window=draw.size(60), norm_eps=0.01, rotary_width=32),
        **(mixture if draw.random() < 0.25 else {}),
    )


DRAWS = {"decoder_layers": decoder_layers}
