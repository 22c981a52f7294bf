"""A program that runs the ranks of all_reduce as streams of one GPU: `-m support.stream_ranks 2 4 8`.

A rank needs the others' kernels to run beside its own, so nothing may make one stream wait for another:

- Streams share a few hardware queues. CUDA_DEVICE_MAX_CONNECTIONS=32 gives each its own, if it is set before
  CUDA starts. That is why this is a program.
- Loading a kernel and allocating memory may wait for the whole GPU, so both are done beforehand.
- Some kernels start only on an idle multiprocessor, so the ranks' blocks must not be able to touch them all.
- The host blocks once a stream's queue is full, so it deals the calls out round by round.
"""

import random
import sys

import torch

import decodeops
from cases.all_reduce import arrival
from decodeops.distributed import new_buffer
from support.ranks import ordered_sum
from support.tensors import FLOATS, Copier, Random, assert_same_bits

PASSES, ROUNDS_IN_PASS = 100, 100
EAGER_PASSES = 10  # The rest replay graphs
TIMEOUT = 5.0


class Ranks:
    """A pass of rounds in many sizes, dtypes and modes. Ranks dawdle before some, or fill the GPU after."""

    def __init__(self, count):
        self.count, self.random = count, random.Random(count)
        self.streams = [torch.cuda.Stream() for _ in range(count)]
        channels = torch.cuda.get_device_properties().multi_processor_count // count
        self.buffers = [new_buffer(count, "cuda")[:channels] for _ in range(count)]
        self.faults = torch.zeros((count, count, 2), dtype=torch.int32, pin_memory=True)
        self.ballast = torch.ones((count, 2, 2048, 4096), dtype=torch.bfloat16, device="cuda")
        self.norm_weight = torch.ones(4096, dtype=torch.bfloat16, device="cuda")

        # Every message is a slice of its dtype's pool, after a gap that must stay as it is.
        self.rounds, ends = [], dict.fromkeys(FLOATS, 0)
        for index in range(ROUNDS_IN_PASS):
            dtype = self.random.choice(FLOATS)
            size = 2_200_001 if index % 50 == 7 else int(2 ** self.random.uniform(0, 19))
            start = ends[dtype] + 8
            ends[dtype] = start + (size + 7) // 8 * 8
            self.rounds.append((dtype, slice(start, start + size), self.random.random() < 0.5))
        self.pools = {
            dtype: torch.empty((count, end), dtype=dtype, device="cuda") for dtype, end in ends.items()
        }
        self.is_message = {
            dtype: torch.zeros(end, dtype=torch.bool, device="cuda") for dtype, end in ends.items()
        }
        for dtype, place, _ in self.rounds:
            self.is_message[dtype][place] = True

    def load_kernels(self):
        for dtype in FLOATS:
            decodeops.all_reduce(**Copier("cuda")(arrival(Random(), dtype=dtype)))
        self.dawdle()
        self.fill_the_gpu(0)
        torch.cuda.synchronize()

    def dawdle(self):
        torch.cuda._sleep(self.random.randrange(100_000))

    def fill_the_gpu(self, rank):
        """With a kernel that starts early if it is let."""
        decodeops.fused_add_rmsnorm(*self.ballast[rank], self.norm_weight)

    def queue(self, rank, dtype, place, two_shot):
        if self.random.random() < 0.1:
            self.dawdle()
        x = self.pools[dtype][rank, place]
        decodeops.all_reduce(x, self.buffers, self.faults[rank], rank, two_shot=two_shot, timeout=TIMEOUT)
        if self.random.random() < 0.1:
            self.fill_the_gpu(rank)

    def run_eagerly(self):
        for round_ in self.rounds:
            for rank in self.random.sample(range(self.count), self.count):
                with torch.cuda.stream(self.streams[rank]):
                    self.queue(rank, *round_)

    def capture(self):
        self.graphs = [torch.cuda.CUDAGraph() for _ in self.streams]
        for rank, (graph, stream) in enumerate(zip(self.graphs, self.streams, strict=True)):
            with torch.cuda.graph(graph, stream=stream):
                for round_ in self.rounds:
                    self.queue(rank, *round_)

    def replay(self):
        for rank in self.random.sample(range(self.count), self.count):
            with torch.cuda.stream(self.streams[rank]):
                self.graphs[rank].replay()

    def assert_pass_is_right(self, run):
        expected = [
            ordered_sum(pool.normal_()).where(self.is_message[dtype], pool)
            for dtype, pool in self.pools.items()
        ]
        torch.cuda.synchronize()
        run()
        torch.cuda.synchronize()
        assert not self.faults.any(), f"[rank, peer, fault]: {self.faults.nonzero().tolist()}"
        assert_same_bits(list(self.pools.values()), expected)


def main():
    for count in map(int, sys.argv[1:]):
        ranks = Ranks(count)
        ranks.load_kernels()
        ranks.capture()
        for index in range(PASSES):
            is_eager = index % (PASSES // EAGER_PASSES) == 0
            ranks.assert_pass_is_right(ranks.run_eagerly if is_eager else ranks.replay)
        print(f"{count} ranks: {PASSES * ROUNDS_IN_PASS} rounds are right", flush=True)


if __name__ == "__main__":
    main()
