"""Seeded choices of sizes, dtypes and options."""

import random

import torch

from support.tensors import FLOATS, Random


class Draw(random.Random):
    """`wide` stretches the sizes that only a GPU has the time for. `tensors` is for the makers in `cases`."""

    def __init__(self, seed, wide=1):
        super().__init__(seed)
        self.tensors, self.wide = Random(seed), wide

    def size(self, largest, step=1, least=1):
        """A multiple of `step`. Half of them are spread evenly, and half by their logarithm."""
        most = largest // step
        return step * (
            self.randint(least, most)
            if self.flag()
            else round((most - least + 1) ** self.random()) + least - 1
        )

    def rows(self, largest=20):
        """Now and then none."""
        return self.size(largest) if self.random() < 0.97 else 0

    def flag(self):
        return self.random() < 0.5

    def flags(self, *names):
        return {name: self.flag() for name in names}

    def some(self, **options):
        return {name: value for name, value in options.items() if self.flag()}

    def float_dtype(self):
        return self.choice(FLOATS)

    def index_dtype(self):
        return self.choice((torch.int32, torch.int64))
