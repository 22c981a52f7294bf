"""Cross-checks with sgl-kernel, whose ops are called as docs/migration.md maps them."""

import pytest
import torch

import decodeops
from cases import lightning, sampling, transfer, trees
from decodeops.reference.trees import node_randomness
from support.registry import run
from support.tensors import BF16, F32, FLOATS, Copier, Random, assert_same_bits, short_name

pytestmark = pytest.mark.cuda
DEVICE = "cuda"


def filled(value, *shape):
    return torch.full(shape, value, device=DEVICE)


@pytest.mark.parametrize("dtype", FLOATS, ids=short_name)
@pytest.mark.parametrize("indices", [None, 3], ids=["all-rows", "some-rows"])
def test_apply_token_bitmask(sgl, dtype, indices):
    args = Copier(DEVICE)(sampling.masks(Random(), batch=5, columns=151936, dtype=dtype, indices=indices))
    theirs = args["logits"].clone()
    sgl.apply_token_bitmask_inplace_cuda(theirs, args["bitmask"], indices and args["indices"].int())
    decodeops.apply_token_bitmask(**args)
    assert_same_bits(args["logits"], theirs)


@pytest.mark.usefixtures("sgl")
@pytest.mark.parametrize(("name", "value"), [("top_k", 50), ("top_p", 0.9)])
def test_renorm_probs(name, value):
    """Its Python functions would hand over to FlashInfer. No row has a tie, of which it keeps every token."""
    probs = Random().uniform((8, 1000), -4, 4).softmax(dim=1).to(DEVICE)
    theirs = torch.empty_like(probs)
    getattr(torch.ops.sgl_kernel, f"{name}_renorm_probs")(probs, theirs, None, value)
    torch.testing.assert_close(decodeops.renorm_probs(probs, **{name: value}), theirs, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("layout", "nodes"),
    [
        (layout, n)
        for layout in ("full", "tree", "packed")
        for n in (2, 4, 8, 17, 32, 64)
        if (layout, n) != ("packed", 64)
    ],
)
def test_build_tree(sgl, layout, nodes):
    args = Copier(DEVICE)(trees.build(Random(), layout, batch=7, nodes=nodes))
    ours = decodeops.build_tree(**args)
    mask = torch.full_like(ours[0], layout != "packed")
    theirs = mask, filled(-1, 7 * nodes), *filled(-1, 3, 7, nodes)
    search = args["parent_list"], args["selected_index"], args["seq_lens"]
    mode = ("full", "tree", "packed").index(layout)
    sgl.build_tree_kernel_efficient(*search, *theirs, *trees.SHAPES[nodes], nodes, mode)
    assert_same_bits(ours, theirs)


def their_verdict(verify, args, *target):
    batch, nodes = args["candidates"].shape
    verdict = [
        filled(0, batch * nodes).int(),
        filled(-1, batch, args["depth"] + 1).int(),
        filled(-1, batch).int(),
    ]
    retrieve_index = torch.arange(batch * nodes, device=DEVICE).view(batch, nodes)
    verify(*verdict, args["candidates"], retrieve_index, args["next_token"], args["next_sibling"], *target)
    return verdict


@pytest.mark.parametrize("nodes", [2, 4, 8, 33, 64])
@pytest.mark.parametrize("depth", [None, 2])
def test_verify_tree_greedy(sgl, nodes, depth):
    args = Copier(DEVICE)(trees.greedy(Random(), batch=50, nodes=nodes, depth=depth))
    theirs = their_verdict(sgl.verify_tree_greedy, args, args["target_tokens"])
    assert_same_bits(decodeops.verify_tree_greedy(**args), theirs)


@pytest.mark.parametrize("nodes", [4, 17])
@pytest.mark.parametrize(("single", "acc"), [(1.0, 1.0), (0.5, 1.0), (1.0, 0.5)])
def test_verify_tree_sampling_under_the_same_random_numbers(sgl, nodes, single, acc):
    """Siblings' tokens are distinct here, since sgl-kernel would count a repeated one twice."""
    random, batch = Random(), 40
    args = trees.sampling(random, batch, nodes, vocabulary=24)
    args["candidates"] = torch.stack([random.permutation(24)[:nodes] for _ in range(batch)])
    args["target_probs"] = (4 * random.uniform((batch, nodes, 24))).softmax(dim=-1) / 2
    args["target_probs"].scatter_add_(
        2,
        args["candidates"].gather(1, args["next_token"].clamp(min=0))[..., None],
        torch.full((batch, nodes, 1), 0.5),
    )
    args = Copier(DEVICE)(args)
    ours = decodeops.verify_tree_sampling(**args, threshold_single=single, threshold_acc=acc)

    numbers = [pair for row in node_randomness(args["seeds"], args["offsets"], nodes) for pair in row]
    coins, draws = torch.tensor(
        [(coin / 2**40, draw / 2**64) for coin, draw in numbers], device=DEVICE
    ).T.contiguous()
    last_nodes = ours[1].amax(dim=1)
    target = (
        coins.view(batch, nodes),
        draws[last_nodes],
        args["target_probs"],
        torch.zeros_like(args["target_probs"]),
    )
    assert_same_bits(
        ours, their_verdict(sgl.tree_speculative_sampling_target_only, args, *target, single, acc)
    )


def test_segment_packbits(sgl):
    args = Copier(DEVICE)(trees.segments(Random(), lengths=(*range(18), 2048, 2049, 40001)))
    theirs = args["out"].clone()
    sgl.segment_packbits(args["x"], args["x_indptr"], args["out_indptr"], theirs, len(args["x_indptr"]) - 1)
    decodeops.segment_packbits(**args)
    assert_same_bits(args["out"], theirs)


LAYERS, LAYER, SLOTS, PAGE, HEADS, HEAD_SIZE = 3, 1, 64, 4, 4, 64
ITEM = HEADS * HEAD_SIZE * BF16.itemsize
TOKEN = LAYERS * ITEM

# The host's layout, and the arguments that follow the slots.
TRANSFERS = {
    "per_layer": ("layer_first", ITEM),
    "per_layer_mla": ("layer_first", ITEM),
    "per_layer_pf_lf": ("page_first", LAYER, ITEM, TOKEN),
    "per_layer_mla_pf_lf": ("page_first", LAYER, ITEM, TOKEN),
    "per_layer_ph_lf": ("page_head", LAYER, ITEM, TOKEN, PAGE, HEADS),
    "per_layer_direct_pf_lf": ("page_first_direct", LAYER, PAGE),
    "all_layer": ("layer_first", ITEM, LAYERS),
    "all_layer_mla": ("layer_first", ITEM, LAYERS),
    "all_layer_lf_pf": ("page_first", ITEM, TOKEN, LAYERS),
    "all_layer_mla_lf_pf": ("page_first", ITEM, TOKEN, LAYERS),
    "all_layer_lf_ph": ("page_head", ITEM, TOKEN, LAYERS, PAGE, HEADS),
    "all_layer_direct_lf_pf": ("page_first_direct", PAGE),
    "direct": ("layer_first", PAGE),
}


def their_pools(op, host, gpu):
    """The pools as sgl-kernel takes them. Each side is a buffer of all layers for K, and maybe one for V."""

    def layers(buffers):
        return [layer for buffer in buffers for layer in buffer.flatten(1, 2)]

    def addresses(buffer):
        return torch.tensor([layer.data_ptr() for layer in buffer], dtype=torch.uint64, device=DEVICE)

    if op == "direct":
        return layers(gpu), layers(host)
    if op == "all_layer_direct_lf_pf":
        return layers(gpu), host
    if op == "per_layer_direct_pf_lf":
        return host, layers(gpu)[LAYER::LAYERS]
    is_layer_first = TRANSFERS[op][0] == "layer_first"
    if op.startswith("per_layer"):
        pairs = [(h[LAYER] if is_layer_first else h, g[LAYER]) for h, g in zip(host, gpu, strict=True)]
    else:
        pairs = [
            (addresses(g), addresses(h) if is_layer_first else h) for h, g in zip(host, gpu, strict=True)
        ]
    return [pool for pair in pairs for pool in pair]


@pytest.mark.parametrize("op", TRANSFERS)
def test_transfer_kv(sgl, op):
    """The ops for one layer load it from the host, and the others save all layers there."""
    layout, *options = TRANSFERS[op]
    copy_engine, is_load = "direct" in op, op.startswith("per_layer")
    random = Random()
    pages = torch.stack([random.permutation(SLOTS // PAGE)[:5] for _ in range(2)])
    src_slots, dst_slots = (
        (PAGE * pages[..., None] + torch.arange(PAGE)).flatten(1).to("cpu" if copy_engine else DEVICE)
    )

    def buffers(layout):
        shape = LAYERS, SLOTS, PAGE, HEADS, HEAD_SIZE, BF16
        return [
            transfer.buffer(Random((layout, part)), layout or "layer_first", *shape)
            for part in range(1 if "mla" in op else 2)
        ]

    def views(buffers, layout):
        return [view for buffer in buffers for view in transfer.layers_of(buffer, layout)]

    ours, theirs = (
        ([host.pin_memory() for host in buffers(layout)], [gpu.to(DEVICE) for gpu in buffers(None)])
        for _ in range(2)
    )
    host, gpu = views(ours[0], layout), views(ours[1], "layer_first")
    pools = (gpu[LAYER::LAYERS], host[LAYER::LAYERS]) if is_load else (host, gpu)
    other_pools = their_pools(op, *theirs)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        decodeops.transfer_kv(*pools, dst_slots, src_slots, copy_engine=copy_engine)
        getattr(sgl.kvcacheio, f"transfer_kv_{op}")(*other_pools, src_slots, dst_slots, *options)
    torch.cuda.synchronize()
    assert_same_bits(ours, theirs)


def test_lightning_attention_decode(sgl):
    """It rounds the products of k and v to their dtype, so these are fp32."""
    if not hasattr(sgl, "lightning_attention_decode"):
        pytest.skip("needs an sgl-kernel that still has the op, such as 0.3.16")
    args = Copier(DEVICE)(lightning.step(Random(), heads=8, sizes=(96, 96), dtype=F32, in_place=False))
    out, state = torch.empty_like(args["out"]), torch.empty_like(args["state"])
    q, k, v = (args[name][:, :, None] for name in "qkv")
    sgl.lightning_attention_decode(q, k, v, args["past_state"], args["slopes"], out[:, :, None], state)
    torch.testing.assert_close(
        run(decodeops, "lightning_attention_decode", args), (out, state), rtol=1e-5, atol=1e-3
    )
