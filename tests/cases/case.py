"""One call of one op."""

from support.tensors import Random


class Case:
    """`make(random, **parameters)` gives the op's arguments by name.

    Every op has a case named "typical", which passes every tensor that it can and takes its batch size as
    `batch`, and one named "empty". A GEMV's fusions are in its "fused-typical". A `large` case is made, run
    and judged on the GPU. The `sanitize` cases between them launch every kernel.
    """

    def __init__(self, op, name, make, /, *, large=False, sanitize=False, **parameters):
        self.op, self.name, self.make, self.parameters = op, name, make, parameters
        self.large, self.sanitize = large, sanitize

    def __str__(self):
        return f"{self.op}-{self.name}"

    def args(self, seed=0, **changes):
        random = Random((str(self), seed), "cuda" if self.large else "cpu")
        return self.make(random, **self.parameters | changes)
