"""Importing this registers decodeops with transformers.

`attn_implementation="decodeops"` then selects our attention, and `from_pretrained` loads quantised
checkpoints onto our layers.
"""

from transformers import AttentionInterface, AttentionMaskInterface
from transformers.quantizers import register_quantizer

from decodeops.integrations.transformers.attention import attend
from decodeops.integrations.transformers.config import METHOD, DecodeopsConfig, claim_checkpoints
from decodeops.integrations.transformers.masks import make_mask
from decodeops.integrations.transformers.quantizer import DecodeopsQuantizer

__all__ = ["DecodeopsConfig"]

AttentionInterface.register("decodeops", attend)
AttentionMaskInterface.register("decodeops", make_mask)
register_quantizer(METHOD)(DecodeopsQuantizer)
claim_checkpoints()
