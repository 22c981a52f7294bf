"""transfer_kv over each link and by each means, and what it refuses."""

import mmap
import weakref

import pytest
import torch

import decodeops
from cases import transfer
from oracles import assert_matches, assert_right, expectations
from support import backends
from support.memory import bytes_allocated
from support.refusals import refusal
from support.tensors import F16, Copier, Random, assert_same_bits, embedded, storage_bytes

SMALL = [case for case in transfer.CASES if not case.large]
either_means = pytest.mark.parametrize("copy_engine", [False, True], ids=["kernel", "engine"])
LINKS = {"gpu-to-gpu": (), "to-host": ("dst",), "from-host": ("src",)}
each_link = pytest.mark.parametrize("on_host", LINKS.values(), ids=LINKS)


def pinned(pools):
    """Copies that keep their strides."""
    storages = {pool.untyped_storage().data_ptr(): pool for pool in pools}
    storages = {key: storage_bytes(pool).pin_memory().untyped_storage() for key, pool in storages.items()}
    return [
        pool.new_empty(0).set_(
            storages[pool.untyped_storage().data_ptr()], pool.storage_offset(), pool.shape, pool.stride()
        )
        for pool in pools
    ]


def placed(args, device, on_host=(), copy_engine=False):
    moved = Copier(device)(args) | {side: pinned(args[side]) for side in on_host}
    if copy_engine:
        moved |= {"dst_slots": args["dst_slots"], "src_slots": args["src_slots"], "max_blocks": None}
    return moved | {"copy_engine": copy_engine}


def assert_transfers(backend, args, **placement):
    expected, args = expectations("transfer_kv", args), placed(args, backend.device, **placement)
    backend.ops.transfer_kv(**args)
    if backend.device == "cuda":
        torch.cuda.current_stream().synchronize()
    assert_matches(args["dst"], expected)


@backends.on("emulator")
@pytest.mark.parametrize("case", SMALL, ids=str)
def test_the_copy_engines_runs(backend, case):
    assert_transfers(backend, case.args(), copy_engine=True)


@backends.on("cuda")
@each_link
@either_means
@pytest.mark.parametrize("default_stream", [False, True], ids=["side-stream", "default-stream"])
def test_each_link(backend, on_host, copy_engine, default_stream):
    with torch.cuda.stream(None if default_stream else torch.cuda.Stream()):
        for case in SMALL:
            assert_transfers(backend, case.args(), on_host=on_host, copy_engine=copy_engine)


@backends.on("cuda")
@pytest.mark.sanitize
@pytest.mark.parametrize("side", ["dst", "src"])
def test_the_hosts_grid_covers_a_long_transfer(backend, side):
    assert_transfers(backend, transfer.transfer(Random(), batch=300, entry=(8, 128, F16)), on_host=[side])


@backends.on("cuda")
@either_means
def test_memory_that_an_engine_registered_itself(backend, copy_engine):
    args = transfer.transfer(Random(), layers=1, entry=(8, 128, F16))
    expected, (values,) = expectations("transfer_kv", args), args["dst"]
    pool = torch.frombuffer(mmap.mmap(-1, values.nbytes), dtype=F16).view_as(values).copy_(values)
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(pool.data_ptr(), pool.nbytes, 0))
    try:
        backend.ops.transfer_kv(**placed(args, "cuda", copy_engine=copy_engine) | {"dst": [pool]})
    finally:
        torch.cuda.synchronize()
        torch.cuda.cudart().cudaHostUnregister(pool.data_ptr())
    assert_matches([pool], expected)


@pytest.mark.cuda
@either_means
def test_a_transfer_keeps_its_place_in_the_stream(copy_engine):
    args = transfer.transfer(Random())
    expected, args = expectations("transfer_kv", args), placed(args, "cuda", ["dst"], copy_engine)
    values, args["src"] = args["src"], [torch.zeros_like(pool) for pool in args["src"]]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        torch._foreach_copy_(args["src"], values)
        decodeops.transfer_kv(**args)
        torch._foreach_zero_(args["src"])
    torch.cuda.synchronize()
    assert_matches(args["dst"], expected)


@pytest.mark.cuda
@either_means
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_pinned_temporaries_keep_their_values_while_the_gpu_is_busy(copy_engine, compiled):
    transfer_kv = torch.compile(decodeops.transfer_kv, fullgraph=True) if compiled else decodeops.transfer_kv
    pool = torch.zeros(4, 8, 128, device="cuda")
    slots = [torch.tensor([slot], device="cpu" if copy_engine else "cuda") for slot in range(4)]

    def send(slot):
        source = torch.full((1, 8, 128), slot + 1.0).pin_memory()
        transfer_kv([pool], [source], slots[slot], slots[0], copy_engine=copy_engine)

    for delay in (0, 200_000_000):  # The first pass loads the kernels, which would wait for the GPU
        pool.zero_()
        torch.cuda._sleep(delay)
        for slot in range(4):
            send(slot)
        assert pool.flatten(1).unique(dim=1).tolist() == [[1], [2], [3], [4]]


@pytest.mark.cuda
@either_means
def test_a_dropped_destination_is_not_reused_before_it_is_written(copy_engine):
    pool = torch.ones(1, 8, 384, device="cuda")
    slots = torch.tensor([0], device="cpu" if copy_engine else "cuda")
    target = torch.zeros(1, 8, 384, pin_memory=True)
    decodeops.transfer_kv([target], [pool], slots, slots, copy_engine=copy_engine)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # The allocator must learn of each stream
        torch.cuda._sleep(200_000_000)
        decodeops.transfer_kv([target], [pool], slots, slots, copy_engine=copy_engine)
    del target
    bystanders = [torch.zeros(1, 8, 384, pin_memory=True) for _ in range(8)]
    torch.cuda.synchronize()
    assert not torch.stack(bystanders).any()


@pytest.mark.cuda
def test_a_transfer_does_not_keep_its_host_pool_alive():
    args = placed(transfer.transfer(Random()), "cuda", ["src"])
    storage = weakref.ref(args["src"][0].untyped_storage())
    decodeops.transfer_kv(**args)
    del args
    assert storage() is None


@pytest.mark.cuda
@pytest.mark.parametrize("side", ["dst", "src"])
def test_a_graph_follows_new_slots_and_host_memory(side):
    args, fresh = placed(transfer.transfer(Random()), "cuda", [side]), transfer.transfer(Random(1))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        decodeops.transfer_kv(**args)
    for name in ("dst_slots", "src_slots"):
        args[name].copy_(fresh[name])
    for pool, values in zip(args["dst"] + args["src"], fresh["dst"] + fresh["src"], strict=True):
        pool.copy_(values)
    graph.replay()
    torch.cuda.synchronize()
    assert_matches(args["dst"], expectations("transfer_kv", fresh))


@either_means
@pytest.mark.parametrize("side", ["dst_slots", "src_slots"])
def test_a_slot_outside_its_pool_skips_the_entry(backend, side, copy_engine):
    args = transfer.transfer(Random(), batch=12, run=4)
    args[side][1:11:2] = torch.tensor([-1, len(args["dst"][0]), 2**31 - 1, 2**32 + 1, -(2**32)])
    assert_transfers(backend, args, copy_engine=copy_engine)


@either_means
def test_entries_move_within_one_pool(backend, copy_engine):
    """As when an accepted path is moved up behind its prefix, where some entries already are."""
    pools = transfer.transfer(Random())["dst"]
    slots = {"dst_slots": torch.tensor([4, 5, 6, 7]), "src_slots": torch.tensor([4, 5, 9, 11])}
    assert_transfers(backend, {"dst": pools, "src": pools, **slots}, copy_engine=copy_engine)


def test_every_bit_pattern_survives(backend):
    source = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(32, 1, -1)
    target, slots = torch.zeros_like(source), torch.arange(32)
    backend.transfer_kv([target.view(F16)], [source.view(F16)], slots, slots.flip(0))
    assert torch.equal(target, source.flip(0))


def test_a_pool_of_no_slots(backend):
    args = transfer.transfer(Random())
    args["src"][0], args["dst"][1] = args["src"][0][:0].clone(), args["dst"][1][:0].clone()
    assert_right(backend, "transfer_kv", args)


@backends.on_kernels
@either_means
def test_slots_past_32_bit_offsets(backend, vast_memory, copy_engine):
    pool = vast_memory.view(-1, 8, 256)
    entries = Random().integers((3, 8, 256), 0, 256, torch.uint8).to(backend.device)
    far, near = torch.tensor(
        [[2**20, 2**21, len(pool) - 1], [0, 1, 2]], device="cpu" if copy_engine else backend.device
    )
    back = torch.zeros_like(entries)
    backend.ops.transfer_kv([pool], [entries], far, near, copy_engine=copy_engine)
    backend.ops.transfer_kv([back], [pool], near, far, copy_engine=copy_engine)
    assert_same_bits((pool[far], back), (entries, entries))


@backends.on_public_ops
def test_a_compiled_transfer_does_not_copy_the_pools(backend):
    def make():
        args = transfer.transfer(Random(), batch=400, entry=(2, 64, F16))
        args |= {name: args[name][:3] for name in ("dst_slots", "src_slots")}
        return expectations("transfer_kv", args), placed(
            args, backend.device, ["src"] * (backend.name == "cuda")
        )

    compiled = torch.compile(decodeops.transfer_kv, fullgraph=True)
    (_, first), (expected, args) = make(), make()
    compiled(**first)
    assert bytes_allocated(backend.device, lambda: compiled(**args)) < args["dst"][0].nbytes / 16
    assert_matches(args["dst"], expected)


BAD_POOLS = {
    "float64": ("dst", lambda pool: pool.double()),
    "another-dtype": ("src", lambda pool: pool.half()),
    "2d": ("dst", lambda pool: pool.flatten(1)),
    "5d": ("src", lambda pool: pool[None, None]),
    "other-heads": ("src", lambda pool: pool.view(-1, 1, 32)),
    "no-heads": ("dst", lambda pool: pool[:, :0]),
    "heads-of-12-bytes": ("dst", lambda pool: pool[..., :6]),
    "gapped": ("dst", lambda pool: embedded(pool, inner_step=2)),
    "broadcast": ("dst", lambda pool: pool[:1].expand_as(pool)),
}


@pytest.mark.parametrize(("side", "change"), BAD_POOLS.values(), ids=BAD_POOLS)
def test_a_bad_pool_is_named_and_nothing_is_copied(backend, side, change):
    args = transfer.transfer(Random())
    args[side][1] = change(args[side][1])
    args, before = placed(args, backend.device), args["dst"][0]
    assert f": {side}[1] must be" in refusal(backend.ops, "transfer_kv", args)
    assert torch.equal(args["dst"][0].cpu(), before)


def assert_refused(args, message):
    assert refusal(decodeops, "transfer_kv", args).startswith(f"transfer_kv: {message}")


def test_options_and_devices_that_make_no_sense():
    args = transfer.transfer(Random())
    assert_refused(
        args | {"copy_engine": True, "max_blocks": 2}, "max_blocks must be None for the copy engine"
    )
    assert_refused(
        args | {"src": [pool.to("meta") for pool in args["src"]]}, "src must be on cpu as dst is, got meta"
    )


@pytest.mark.cuda
def test_memory_that_the_gpu_or_the_host_cannot_reach():
    args = transfer.transfer(Random())
    by_kernel, by_engine = placed(args, "cuda"), placed(args, "cuda", copy_engine=True)
    for call in (by_kernel, by_engine):
        assert_refused(call | {"src": args["src"]}, "src[0] must be on the GPU or in pinned memory")
        off_by_one = pinned([embedded(pool, aligned=False) for pool in args["src"]])
        assert_refused(call | {"src": off_by_one}, "src[0] must be laid out")
    assert_refused(by_kernel | {"copy_engine": True}, "dst_slots must be on cpu for the copy engine")
    assert_refused(by_engine | {"copy_engine": False}, "dst_slots must be on cuda:0 without copy_engine")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        decodeops.transfer_kv(**by_kernel)
        assert_refused(by_engine, "copy_engine must be False in a CUDA graph")
