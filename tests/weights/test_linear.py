"""`Int4Linear` and `Fp4Linear`: what they compute, and that torch's ways with modules leave them intact."""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import decodeops
from decodeops import formats
from decodeops.linear import ExpertWeights, Fp4Linear, Fp8Linear, Int4Linear, expert_layer
from oracles import assert_matches, expectations
from support import backends
from support.graphs import capture
from support.tensors import BF16, F16, F32, FLOATS, Random, assert_same_bits, short_name, storage_bytes

INPUTS, OUTPUTS = 288, 24
pytestmark = backends.on_public_ops


def reordered(linear):
    order = Random().permutation(INPUTS).to(linear.weight.device)
    packed = formats.quantize_int4(linear.weight[:, order], 64, symmetric=False)
    return Int4Linear.from_packed(packed._replace(x_perm=order), linear.bias)


def fused(linear):
    parts = [formats.quantize_nvfp4(rows) for rows in linear.weight.chunk(3)]
    return Fp4Linear.from_packed(formats.fuse(parts), linear.bias)


# How to make a layer from an nn.Linear, and how to make a blank one that can load its state.
KINDS = {
    "int4": (Int4Linear.from_linear, Int4Linear),
    "int4-searched": (
        partial(Int4Linear.from_linear, group_size=160, search=True),
        partial(Int4Linear, group_size=256),
    ),
    "int4-reordered": (reordered, partial(Int4Linear, group_size=64, symmetric=False, activation_order=True)),
    "fp4": (Fp4Linear.from_linear, Fp4Linear),
    "fp4-fused": (fused, Fp4Linear),
    "fp8": (Fp8Linear.from_linear, Fp8Linear),
}
each_kind = pytest.mark.parametrize("kind", KINDS)
each_type = pytest.mark.parametrize("kind", ["int4-reordered", "fp4"])


def float_layer(device, dtype=BF16, seed=0):
    random, linear = Random(seed), nn.Linear(INPUTS, OUTPUTS)
    linear.load_state_dict(
        {"weight": random.normal((OUTPUTS, INPUTS)) / 16, "bias": random.normal((OUTPUTS,))}
    )
    return linear.to(device, dtype)


def make(kind, device, seed=0):
    return KINDS[kind][0](float_layer(device, seed=seed))


def inputs(device, rows=3, dtype=BF16):
    return Random(rows).normal((rows, INPUTS), dtype).to(device)


@each_kind
@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
def test_a_layer_stands_in_for_its_linear(backend, kind, dtype):
    linear, x = float_layer(backend.device, dtype), inputs(backend.device, 6, dtype).view(2, 3, INPUTS)
    layer = KINDS[kind][0](linear)
    assert (layer.in_features, layer.out_features) == (INPUTS, OUTPUTS)
    op = {Int4Linear: "gemv_int4", Fp4Linear: "fp4_gemv", Fp8Linear: "scaled_gemv"}[type(layer)]
    assert_matches(
        [layer(x)], expectations(op, {"x": x, "bias": linear.bias.detach(), **layer.packed._asdict()})
    )
    assert (layer(x) - linear(x)).norm() < 0.3 * linear(x).norm()


@pytest.mark.parametrize("layer_type", [Int4Linear, Fp4Linear])
def test_a_layer_needs_no_bias(backend, layer_type):
    layer = layer_type.from_linear(nn.Linear(INPUTS, OUTPUTS, bias=False, device=backend.device))
    assert "bias" not in layer.state_dict()
    assert layer(0 * inputs(backend.device)).eq(0).all()


def test_a_layer_keeps_a_group_size_that_its_shapes_do_not_tell(backend):
    layer, x = make("int4", backend.device), inputs(backend.device, dtype=F32)
    assert layer.group_size == 128
    packed = layer.packed
    torch.testing.assert_close(
        decodeops.gemv_int4(packed.weight, packed.scales, x, bias=layer.bias), layer(x)
    )


def through_torch_save(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(state):
    safetensors = pytest.importorskip("safetensors.torch")
    return safetensors.load(safetensors.save(state))


@each_kind
@pytest.mark.parametrize("through", [through_torch_save, through_safetensors])
@pytest.mark.parametrize("on_meta", [False, True])
def test_state_dicts_round_trip(backend, kind, through, on_meta):
    layer, x = make(kind, backend.device), inputs(backend.device)
    blank = KINDS[kind][1](INPUTS, OUTPUTS, device="meta" if on_meta else backend.device, dtype=F16)
    blank.to(BF16).load_state_dict(through(layer.state_dict()), assign=on_meta)
    blank.to(backend.device)
    assert_same_bits(blank.packed, layer.packed)
    assert_same_bits((blank(x), copy.deepcopy(layer)(x)), (layer(x), layer(x)))


@each_type
def test_a_layer_survives_pickle(backend, kind):
    layer, x = make(kind, backend.device), inputs(backend.device)
    unpickled = pickle.loads(pickle.dumps(layer))
    assert_same_bits((unpickled.packed, unpickled(x)), (layer.packed, layer(x)))


def test_a_state_dict_of_another_kind_is_refused(backend):
    int4, fp4 = make("int4", backend.device), make("fp4", backend.device)
    for layer, state, message in [
        (int4, float_layer("cpu").state_dict(), "Missing key.*codes"),
        (int4, Int4Linear(INPUTS, OUTPUTS, symmetric=False).state_dict(), "Unexpected key.*zeros"),
        (int4, fp4.state_dict(), "codes must be torch.int32"),
        (
            fp4,
            fp4.state_dict() | {"scales": fp4.scales.view(torch.uint8)},
            "scales must be torch.float8_e4m3fn",
        ),
    ]:
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(state)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"group_size": 32}, "scales must be of shape"), ({"group_size": 96, "symmetric": False}, "zeros")],
)
def test_a_refused_state_dict_changes_nothing(backend, options, message):
    layer = make("int4", backend.device)
    before = copy.deepcopy(layer.state_dict())
    other = Int4Linear.from_linear(float_layer("cpu", F16, seed=1), **options)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(other.state_dict())
    assert (layer.group_size, layer.scales.dtype) == (128, BF16)
    assert_same_bits(list(layer.state_dict().values()), list(before.values()))


CASTS = {
    "half": (nn.Module.half, F16),
    "float": (nn.Module.float, F32),
    "to": (lambda model: model.to(F16), F16),
    "type": (lambda model: model.type(F16), F16),
}


@each_type
@pytest.mark.parametrize(("cast", "dtype"), CASTS.values(), ids=CASTS)
def test_a_cast_changes_only_the_bias(backend, kind, cast, dtype):
    layer = make(kind, backend.device)
    before = copy.deepcopy(layer.packed)
    cast(nn.Sequential(layer))
    assert_same_bits(layer.packed, before)
    assert layer.bias.dtype == layer(inputs(backend.device, dtype=dtype)).dtype == dtype


@each_type
def test_a_move_takes_every_tensor_along(backend, kind):
    layer, expected = make(kind, "cpu"), make(kind, "cpu")
    x = inputs("cpu", dtype=F32)
    out = layer.to(backend.device, F32)(x.to(backend.device))
    assert (out.cpu() - expected(x)).norm() < 1e-5 * expected(x).norm()
    assert all(buffer.is_meta for buffer in layer.to("meta", F16).buffers())
    layer.to_empty(device="cpu").load_state_dict(expected.state_dict())
    assert_same_bits(layer.packed, expected.packed)


@each_type
def test_a_layer_can_be_batch_invariant(backend, kind):
    layer, x = make(kind, backend.device), inputs(backend.device, 40, F32)
    layer.batch_invariant = True
    assert_same_bits(torch.cat([layer(rows) for rows in x.split([1, 4, 35])]), layer(x))


@each_type
@pytest.mark.filterwarnings("ignore:.*an autograd kernel was not registered")
@pytest.mark.parametrize("grad", [False, True], ids=["no-grad", "grad-mode"])
def test_one_compiled_graph_serves_every_batch_and_new_weights(backend, kind, grad):
    torch.compiler.reset()
    model = nn.Sequential(nn.LayerNorm(INPUTS, device=backend.device, dtype=BF16), make(kind, backend.device))
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True), torch.set_grad_enabled(grad):
        for rows in (3, 7, 70):
            model[1].load_state_dict(make(kind, backend.device, seed=rows).state_dict())
            x = inputs(backend.device, rows)
            assert_same_bits(compiled(x).detach(), model(x).detach())


def test_inductor_compiles_both_layers(backend):
    torch.compiler.reset()
    layers, x = [make(kind, backend.device) for kind in ("int4-reordered", "fp4")], inputs(backend.device)

    def both(x):
        return [layer(x) for layer in layers]

    with torch._inductor.config.patch(compile_threads=1):
        assert_same_bits(torch.compile(both, fullgraph=True)(x), both(x))


class Promises(TorchDispatchMode):
    """Records the `constant_weights` of each GEMV."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "decodeops":
            self.made.append((kwargs or {}).get("constant_weights", False))
        return op(*args, **kwargs or {})


@each_type
@pytest.mark.parametrize("allowed", [True, False], ids=["asked", "default"])
def test_constant_weights_are_promised_only_in_graphs_and_on_request(backend, kind, allowed):
    layer, x = make(kind, backend.device), inputs(backend.device)
    if allowed:
        layer.constant_weights = True
    with Promises() as eager:
        expected = layer(x)
    assert eager.made == [False]

    nodes = torch.export.export(layer, (x,)).graph.nodes
    assert any(node.kwargs.get("constant_weights") for node in nodes) == allowed

    if backend.device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph), Promises() as captured:
            out = layer(x)
        graph.replay()
        assert captured.made == [allowed]
        assert_same_bits(out, expected)


@each_type
def test_an_eager_call_may_follow_a_late_write_of_its_weight(backend, kind):
    if backend.device != "cuda" or torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("dependent launch needs sm_90")
    pytest.importorskip("triton")
    from support.late_write import late_copy

    layer, x = make(kind, "cuda"), inputs("cuda")
    expected, codes = layer(x), layer.codes.clone()
    late_copy(storage_bytes(layer.codes).fill_(0xFF), storage_bytes(codes))
    assert_same_bits(layer(x), expected)


@pytest.mark.parametrize("tokens", [1, 5, 80])
def test_experts_may_follow_a_late_write_of_their_second_matrix(backend, tokens):
    """Their second product reads it early, which is safe only because the first has waited."""
    if backend.device != "cuda" or torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("dependent launch needs sm_90")
    pytest.importorskip("triton")
    from support.late_write import late_copy

    random = Random()
    x, gate_up, down = (
        random.normal(shape, BF16).cuda() for shape in [(tokens, 256), (4, 256, 256), (4, 256, 128)]
    )
    routing = random.normal((tokens, 2)).cuda(), torch.tensor([[3, 1]] * tokens, device="cuda")
    run = partial(expert_layer, x, ExpertWeights(gate_up), ExpertWeights(down), *routing)
    expected, saved = run(), down.clone()
    late_copy(storage_bytes(down).fill_(0xFF), storage_bytes(saved))
    assert_same_bits(run(), expected)


@pytest.mark.parametrize("layer_type", [Int4Linear, Fp4Linear])
def test_a_graph_may_write_a_layers_codes_just_before_it(backend, layer_type):
    """As offloading does. A copy by two blocks is still running when the product starts."""
    if backend.device != "cuda":
        pytest.skip("needs CUDA graphs")
    size = 4096
    layer, other = (layer_type.from_linear(nn.Linear(size, size, device="cuda")) for _ in range(2))
    x, stale = Random().normal((1, size), BF16).cuda(), other.codes
    expected, fresh, slots = layer(x), layer.codes.clone(), torch.arange(size, device="cuda")
    target, source = (codes.view(torch.uint8).view(size, 1, -1) for codes in (layer.codes, fresh))

    def fetch_and_run():
        decodeops.transfer_kv([target], [source], slots, slots, max_blocks=2)
        return layer(x)

    fetch_and_run()
    graph, out = capture(fetch_and_run)
    for _ in range(3):
        layer.codes.copy_(stale)
        graph.replay()
        assert_same_bits(out, expected)


def test_bad_layers_are_refused(backend):
    for call in (
        lambda: Int4Linear(40, 8),
        lambda: Int4Linear(64, 8, group_size=48),
        lambda: Fp4Linear(0, 8),
        lambda: Fp4Linear.from_linear(nn.Linear(40, 8, device=backend.device)),
        lambda: Fp4Linear.from_packed(formats.quantize_nvfp4(torch.ones(2, 8, 64, device=backend.device))),
    ):
        with pytest.raises(ValueError, match=r" must be .+, got "):
            call()
