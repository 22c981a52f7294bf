"""A small decoder for Llama, Mistral and Qwen models, built from the ops, and generation with it."""

from decodeops.models.checkpoint import Checkpoint, load
from decodeops.models.config import Mixture, ModelConfig, UnsupportedModel
from decodeops.models.decoder import Decoder, DecoderBlock
from decodeops.models.generation import Generation, Sampling, Speculation, generate
from decodeops.models.rotary import Rotary
from decodeops.models.text import encode_prompt, stream_text

__all__ = [
    "Checkpoint",
    "Decoder",
    "DecoderBlock",
    "Generation",
    "Mixture",
    "ModelConfig",
    "Rotary",
    "Sampling",
    "Speculation",
    "UnsupportedModel",
    "encode_prompt",
    "generate",
    "load",
    "stream_text",
]
