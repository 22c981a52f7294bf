"""Cases of the speculative family. A warp looks at 128 places at once, and a block at 4096."""

from itertools import product

import torch

from cases.case import Case


def histories(random, batch=6, columns=200, vocabulary=4, index=torch.int32, **options):
    """A small vocabulary gives many matches, of which only the latest will do."""
    history = random.integers((batch, columns), 0, vocabulary, index)
    return {"history": history, "seq_lens": random.integers((batch,), 0, columns + 1), **options}


def planted(random, columns, distances):
    """Distinct tokens, but for one copy of the last three in each row, this far back."""
    history = torch.stack([random.permutation(columns) for _ in distances])
    for row, distance in zip(history, distances, strict=True):
        row[-3 - distance : -distance] = row[-3:]
    return {"history": history, "seq_lens": torch.full((len(distances),), columns)}


def draft_cases():
    def case(name, make=histories, **parameters):
        return Case("find_candidate_draft", name, make, **parameters)

    for bits, ngram in product((32, 64), (1, 2, 3, 6)):
        index = getattr(torch, f"int{bits}")
        yield case(f"int{bits}-n{ngram}", index=index, ngram=ngram, sanitize=ngram == 3)
    for columns in (0, 1, 4, 128, 129):
        yield case(f"{columns}-columns", columns=columns, vocabulary=2, batch=12)
    for max_draft in (0, 1, 100):
        yield case(f"k{max_draft}", max_draft=max_draft, ngram=4)
    yield case("one-token-repeated", vocabulary=1)
    yield case("ngram-beyond-the-row", vocabulary=1, ngram=2**30)
    yield case("planted", planted, columns=9000, distances=(3, 1024, 1025, 4096, 4097, 8997), sanitize=True)
    yield case("typical", batch=4, vocabulary=2)
    yield case("empty", batch=0)
    yield case("131072-columns", batch=16, columns=131072, vocabulary=40, large=True)


CASES = list(draft_cases())
