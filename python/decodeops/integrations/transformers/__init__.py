"""Importing this registers decodeops with transformers, as `attn_implementation="decodeops"`."""

from transformers import AttentionInterface, AttentionMaskInterface

from decodeops.integrations.transformers.attention import attend
from decodeops.integrations.transformers.masks import make_mask

AttentionInterface.register("decodeops", attend)
AttentionMaskInterface.register("decodeops", make_mask)
