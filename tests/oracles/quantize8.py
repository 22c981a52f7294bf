"""The 8-bit quantisers give their references' values exactly."""

from decodeops import reference
from oracles.quantize import exactly

ORACLES = {op: exactly(getattr(reference, op), "codes", "scales") for op in ("quantize_fp8", "quantize_int8")}
