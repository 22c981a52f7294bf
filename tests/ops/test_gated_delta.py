"""gated_delta_decode: its meaning, drafts, slots, special values and refusals."""

import math

import pytest
import torch

from cases.gated_delta import step
from oracles import assert_right
from support import backends
from support.marks import each_far_index, each_float
from support.memory import bytes_allocated
from support.planted import assert_caught
from support.refusals import assert_refused, changed, to, zeros
from support.registry import run
from support.tensors import BF16, F16, F32, Copier, Random, assert_same_bits, embedded

OP = "gated_delta_decode"
PER_TOKEN = "out", "qkv", "a", "b", "z"
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "layer_types": ["linear_attention"]}


def qwen_layer():
    models = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
    config = models.Qwen3_5TextConfig(**SIZES, **heads, linear_key_head_dim=16, linear_value_head_dim=24)
    layer = models.Qwen3_5GatedDeltaNet(config, 0)

    def arguments(x):
        gates = {
            "a": layer.in_proj_a(x),
            "b": layer.in_proj_b(x),
            "a_log": layer.A_log,
            "dt_bias": layer.dt_bias,
        }
        norm = {"z": layer.in_proj_z(x).unflatten(1, (6, 24)), "norm_weight": layer.norm.weight}
        return gates | norm | {"qkv": layer.in_proj_qkv(x), "norm_eps": config.rms_norm_eps}

    return layer, arguments, layer.out_proj, (6, 24, 16)


def kimi_layer():
    models = pytest.importorskip("transformers.models.kimi_linear.modeling_kimi_linear")
    config = models.KimiLinearConfig(**SIZES, linear_num_heads=3, linear_head_dim=16)
    layer = models.KimiLinearDeltaAttention(config, 0)
    forget = layer.forget_gate

    def arguments(x):
        return {
            "qkv": torch.cat([layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)], dim=1),
            "a": forget.f_b_proj(forget.f_a_proj(x)).unflatten(1, (3, 16)),
            "b": layer.b_proj(x),
            "a_log": forget.A_log.flatten(),
            "dt_bias": forget.dt_bias.view(3, 16),
            "z": layer.g_b_proj(layer.g_a_proj(x)).unflatten(1, (3, 16)),
            "norm_weight": layer.o_norm.weight,
            "norm_eps": config.rms_norm_eps,
            "activation": "sigmoid",
        }

    return layer, arguments, layer.o_proj, (3, 16, 16)


@pytest.mark.parametrize("make", [qwen_layer, kimi_layer])
@torch.no_grad()
def test_steps_add_up_to_the_layer_in_transformers(backend, make):
    (layer, arguments, project, state_shape), random = make(), Random()
    for parameter in layer.parameters():
        parameter.copy_(random.uniform(parameter.shape, -0.5, 0.5))
    x, weight = random.normal((2, 7, 32)), layer.conv1d.weight[:, 0]
    out = torch.empty(2, 7, *state_shape[:2])
    state, conv_state = torch.zeros(2, *state_shape), torch.zeros(2, len(weight), 3)
    for t in range(7):
        backend.gated_delta_decode(out[:, t], state, conv_state, conv_weight=weight, **arguments(x[:, t]))
    torch.testing.assert_close(project(out.flatten(2)), layer(x), rtol=1e-4, atol=1e-4)


def tokens_of(args, tokens):
    return {name: args[name][tokens].clone() for name in PER_TOKEN}


@backends.on_kernels
@pytest.mark.parametrize("state_dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("accepted", [1, 3, 4])
def test_accepted_drafts_give_the_bits_of_single_steps(backend, state_dtype, accepted):
    drafted = step(Random(), batch=1, drafts=3, state_dtype=state_dtype)
    following = drafted | tokens_of(step(Random(1), batch=1, drafts=3), slice(None))
    slots, skipped = drafted["slots"][0], drafted["accepted"].item() - 1
    alone = drafted | {
        "state": drafted["state"][slots[skipped]][None].clone(),
        "conv_state": drafted["conv_state"][slots[0], :, skipped : skipped + 3][None].clone(),
        **dict.fromkeys(("slots", "q_indptr", "accepted")),
    }
    run(backend, OP, drafted)
    run(backend, OP, following | {"accepted": torch.tensor([accepted])})
    for args, t in [*((drafted, t) for t in range(accepted)), *((following, t) for t in range(4))]:
        out, state, _ = run(backend, OP, alone | tokens_of(args, [t]))
        assert_same_bits(out[0], args["out"][t])
        if args is following:
            assert_same_bits(state[0], args["state"][slots[t]])


def test_one_slot_for_all_tokens_keeps_the_last_state(backend):
    apart, together = (step(Random(), batch=1, drafts=2) for _ in range(2))
    slots = apart["slots"][0]
    together["state"][slots[0]] = together["state"][slots[together["accepted"].item() - 1]].clone()
    out, state, _ = run(backend, OP, together | {"slots": slots[:1].expand(1, 3)})
    assert_same_bits((out, state[slots[0]]), (run(backend, OP, apart)[0], apart["state"][slots[2]]))


@backends.on_kernels
@pytest.mark.parametrize("state_dtype", [F32, BF16], ids=str)
def test_a_request_does_not_feel_the_batch(backend, state_dtype):
    """Alone its heads are split four ways, and in this batch not at all."""
    args = step(
        Random(), batch=150 if backend.name == "cuda" else 13, sizes=(24, 96), state_dtype=state_dtype
    )
    alone = args | tokens_of(args, [3]) | {name: args[name][[3]] for name in ("state", "conv_state")}
    assert_same_bits(run(backend, OP, alone), [result[3:4] for result in run(backend, OP, args)])


def assert_only_request_1_is_spoiled(backend, args):
    tokens, own = slice(*args["q_indptr"][1:3].tolist()), args["slots"][1].long()
    own = own[(own >= 0) & (own < len(args["state"]))]
    before = args["state"][own], args["conv_state"][own]
    out, state, conv_state = assert_right(backend, OP, args)
    assert out[tokens].isnan().all()
    assert out.isfinite().sum() == out.numel() - out[tokens].numel()
    assert_same_bits((state[own], conv_state[own]), before)


@each_far_index
@pytest.mark.parametrize("place", ["first slot", "accepted slot", "accepted"])
def test_a_bad_index_spoils_its_own_output_and_no_state(backend, index, value, place):
    args = step(Random(), slots=index, drafts=2)
    args["out"].zero_()
    args["accepted"][1] = value if place == "accepted" else 2
    if place != "accepted":
        args["slots"][1, int(place == "accepted slot")] = value
    assert_only_request_1_is_spoiled(backend, args)


@pytest.mark.parametrize(
    "fault", ["null slot", "slot past the pool", "none accepted", "too many accepted", "too long"]
)
def test_indices_just_out_of_range(backend, fault):
    args = step(Random(), drafts=2)
    args["out"].zero_()
    if fault == "null slot":
        args["null_slot"] = args["slots"][1, 0].item()
    elif fault == "slot past the pool":
        args["slots"][1, 0] = len(args["state"])
    elif fault == "too long":
        args["q_indptr"][1] = 1
    else:
        args["accepted"][1] = 0 if fault == "none accepted" else 4
    assert_only_request_1_is_spoiled(backend, args)


@pytest.mark.parametrize(
    "q_indptr", [[0, 3, 3, 3], [0, 3, 2, 1], [0, 3, 7, 9], [0, 3, -1, 6], [0, 3, 2**32 + 5, 6]], ids=str
)
def test_requests_without_a_range_of_tokens_write_nothing(backend, q_indptr):
    args = step(Random(), drafts=2) | {"q_indptr": torch.tensor(q_indptr)}
    args["out"].zero_()
    others = args["slots"][1:].flatten()
    before = args["state"][others], args["conv_state"][others]
    out, state, conv_state = assert_right(backend, OP, args)
    assert out[3:].eq(0).all()
    assert_same_bits((state[others], conv_state[others]), before)


def test_a_draft_without_a_slot_is_still_verified(backend):
    args = step(Random(), batch=1, drafts=3)
    args["slots"][0, [t for t in range(1, 4) if t != args["accepted"].item() - 1]] = -1
    assert assert_right(backend, OP, args)[0].isfinite().all()


def test_gates_at_their_extremes(backend):
    args = step(Random(), batch=5, dtype=F32)
    for name in ("a", "b", "z"):
        args[name].view(5, -1)[:] = torch.tensor([-80, -15, 0, 25, 1e4])[:, None]
    args["qkv"][2], args["conv_state"][2] = 0, 0  # Vectors of no length
    assert all(result.isfinite().all() for result in assert_right(backend, OP, args))


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize(
    ("name", "element", "heads"), [("qkv", 45, [2, 3]), ("qkv", 210, [1]), ("state", 9, [0])]
)
def test_nan_and_infinity_reach_only_the_heads_that_depend_on_them(backend, name, element, heads, value):
    args = step(Random())
    args["conv_weight"].abs_()
    args[name].view(3, -1)[1, element] = value
    out, _, _ = run(backend, OP, args)
    assert out[1, heads].isnan().all()
    assert out.isfinite().sum() == out.numel() - out[1, heads].numel()


@each_float
def test_faults_are_caught(dtype):
    def args():
        return step(Random(), sizes=(128, 32), dtype=dtype, weight_dtype=F32, drafts=1)

    assert_caught(OP, args(), {"activation": "sigmoid"})
    assert_caught(OP, args(), {"norm_eps": 1e-2})
    assert_caught(OP, args(), {"conv_weight": args()["conv_weight"].half()}, result=1)
    assert_caught(OP, args(), {"a_log": args()["a_log"].half()}, result=1)
    assert_caught(OP, args(), {"state": args()["state"].half().float()}, result=1)
    assert_caught(OP, args(), {"qkv": args()["qkv"].roll(1, dims=0)}, result=2)


@backends.on_kernels
def test_strided_states_and_slices_of_a_projection_are_not_copied(backend):
    args = Copier(backend.device)(step(Random(), slots=torch.int32, channels_last=True))
    args |= {name: embedded(args[name]) for name in ("state", *PER_TOKEN)}
    assert bytes_allocated(backend.device, lambda: run(backend, OP, args)) == 0


REFUSALS = {
    "key-size-136": ("state", {"state": zeros(11, 4, 48, 136)}),
    "value-size-44": ("state", {"state": zeros(11, 4, 44, 40)}),
    "f16-state-under-bf16": ("state", {"state": to(F16)}),
    "pool-without-slots": ("state", {"slots": None}),
    "three-key-heads-for-four": ("qkv", {"qkv": zeros(6, 2 * 3 * 40 + 4 * 48)}),
    "no-key-heads": ("qkv", {"qkv": zeros(6, 4 * 48)}),
    "three-taps": ("conv_weight", {"conv_weight": lambda weight: weight[:, 1:]}),
    "no-room-for-drafts": ("conv_state", {"conv_state": lambda state: state[..., 1:]}),
    "17-tokens": ("slots", {"slots": zeros(3, 17)}),
    "decays-by-column-with-a-bias-by-head": ("dt_bias", {"a": zeros(6, 4, 40)}),
}


@pytest.mark.parametrize(("argument", "changes"), REFUSALS.values(), ids=REFUSALS)
def test_a_refused_call_changes_no_state(backend, argument, changes):
    args = changed(step(Random(), drafts=2), changes)
    before = args["state"].clone(), args["conv_state"].clone()
    assert_refused(backend, OP, args, f"{argument} must be")
    assert_same_bits((args["state"], args["conv_state"]), before)
