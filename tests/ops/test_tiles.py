"""Each kind of tile of the many-rows mainloop, whether or not the model of the time would choose it here."""

import ctypes
from functools import partial
from itertools import cycle
from typing import NamedTuple

import pytest

from cases import gemv, scaled
from oracles import assert_right
from support import backends
from support.tensors import BF16, F16, F32, Random

pytestmark = backends.on("emulator")


class Tiles(NamedTuple):
    rows: int
    columns: int
    slices: int = 1
    splits: int = 1
    sharers: int = 1
    is_swapped: bool = False


NARROW = [
    Tiles(48, 64, 4),
    Tiles(128, 48, 2, 2),
    Tiles(64, 16, 4, 3),
    Tiles(256, 64, 1, 3),
    Tiles(96, 32, 2, 1, 2),
]
WIDE = [Tiles(64, 128, 2, 2), Tiles(176, 80, 1, 3), Tiles(160, 112, 1, 1, 2), Tiles(128, 96, 1, 2)]
SWAPPED = [
    Tiles(64, 64, 2, 2, 1, True),
    Tiles(80, 128, 1, 2, 1, True),
    Tiles(96, 64, 2, 1, 2, True),
    Tiles(112, 192, 1, 2, 1, True),
    Tiles(128, 192, 1, 1, 1, True),
]
by_block = partial(scaled.scaled, scaling=scaled.SCALINGS["block"])
FORMATS = {
    "bf16": ("gemv", gemv.plain, [Tiles(32, 16, 4, 3), NARROW[1], NARROW[3], *WIDE]),
    "int4": ("gemv_int4", gemv.int4, NARROW + WIDE),
    "int4-zeros": ("gemv_int4", partial(gemv.int4, zeros=8), NARROW),
    "int4-g32": ("gemv_int4", partial(gemv.int4, group=32), [WIDE[0], WIDE[2]]),
    "int4-g256": ("gemv_int4", partial(gemv.int4, group=256), [WIDE[0], WIDE[2]]),
    "int4-fp32-scales": ("gemv_int4", partial(gemv.int4, zeros=8, scale_dtype=F32), NARROW[:2] + WIDE),
    "nvfp4": ("fp4_gemv", partial(gemv.fp4, alpha=()), NARROW + WIDE),
    "int8": ("scaled_gemv", partial(scaled.scaled, dtype=scaled.I8), NARROW + WIDE),
    "fp8-row": ("scaled_gemv", scaled.scaled, SWAPPED),
    "fp8-block": ("scaled_gemv", by_block, NARROW + WIDE + SWAPPED),
}
# The first four make whole vectors of 16-bit outputs, which swapped tiles need.
EPILOGUES = {
    "plain": {"n": 272},
    "residual": {"n": 304, "out_dtype": F16, "residual": True},
    "stacked": {"n": 384, "gated": True, "gate_layout": "stacked", "residual": True},
    "gelu": {"n": 288, "gated": True, "gate_layout": "interleaved", "activation": "gelu"},
    "fp32": {"n": 272, "out_dtype": F32, "residual": True},
    "ragged-gates": {"n": 270, "gated": True, "gate_layout": "interleaved", "residual": True},
}


def runs():
    """Swapped tiles have an epilogue of their own, so each meets all that it can take."""
    turns = cycle(EPILOGUES)
    for name, (_, _, kinds) in FORMATS.items():
        for tiles in kinds:
            for epilogue in list(EPILOGUES)[:4] if tiles.is_swapped else [next(turns)]:
                epilogue = "gelu" if tiles.sharers > 1 and epilogue == "ragged-gates" else epilogue
                # An fp32 result keeps the weights exact, and then small groups have no wide tiles.
                epilogue = "residual" if name == "int4-g32" and epilogue == "fp32" else epilogue
                yield pytest.param(name, tiles, epilogue, id=f"{name}-{'-'.join(map(str, tiles))}-{epilogue}")


@pytest.fixture
def tiles(backend, request):
    require = ctypes.CDLL(backends.emulator_path()).require_tiles
    require(*request.param)
    yield request.param
    require(*Tiles(0, 0))


def arguments(make, tiles, k, n, residual=False, **options):
    """The last tile of columns is never full."""
    random, batch = Random(), tiles.columns * tiles.sharers - 3
    args = make(random, n=n, k=k, batch=batch, bias=F32, **{"out_dtype": BF16} | options)
    if residual:
        args["residual"] = random.normal((batch, n // 2 if args.get("gated") else n), args["out_dtype"])
    return args


@pytest.mark.parametrize(("name", "tiles", "epilogue"), list(runs()), indirect=["tiles"])
def test_right(backend, name, tiles, epilogue):
    op, make, _ = FORMATS[name]
    assert_right(backend, op, arguments(make, tiles, 672, **EPILOGUES[epilogue]))


@pytest.mark.parametrize("name", ["int4-zeros", "nvfp4", "fp8-block"])
@pytest.mark.parametrize("tiles", [Tiles(32, 16, 4), Tiles(32, 16, 2, 2)], indirect=True, ids=str)
def test_slices_take_turns_across_windows_of_scales(backend, name, tiles):
    op, make, _ = FORMATS[name]
    assert_right(backend, op, arguments(make, tiles, 9888, 32))


@pytest.mark.parametrize("name", ["int4", "nvfp4"])
@pytest.mark.parametrize(
    "tiles", [Tiles(64, 128, 2), Tiles(64, 128, 2, 1, 2), Tiles(64, 112, 2)], indirect=True, ids=str
)
def test_slices_share_an_odd_ring(backend, name, tiles):
    """Five stages of the widest fit, so each goes to the two slices in turn."""
    op, make, _ = FORMATS[name]
    assert_right(backend, op, arguments(make, tiles, 4480, 64))
