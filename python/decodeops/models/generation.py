"""Generation for a batch of prompts. A step keeps all its state on the device, so a graph holds it."""

import functools
import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

import decodeops
from decodeops.models.cache import Placement
from decodeops.models.decoder import Decoder

PREFILL_CHUNK = 1024  # Bounds the activations of a long prompt
STEPS_PER_READ = 16  # On a GPU. More would hide the host better, but run further past an end token
FIRST_STEPS_PER_READ = 4  # With speculation, after drafting has been turned on or off

Prompts = Sequence[Sequence[int]]


class Speculation(NamedTuple):
    """Prompt lookup: drafts the `max_draft` tokens that last followed a row's latest `ngram` tokens."""

    ngram: int = 3
    max_draft: int = 5


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The settings of `decodeops.sample`. Prompt i takes `seed + i`, and positions are the offsets."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        for name, is_valid, expected in (
            ("temperature", 0 <= self.temperature <= 1e30, "from 0 to 1e30"),
            ("top_k", isinstance(self.top_k, int) and 0 <= self.top_k < 2**63, "an int64 of at least 0"),
            ("top_p", 0 <= self.top_p <= 1, "from 0 to 1"),
            ("min_p", 0 <= self.min_p <= 1, "from 0 to 1"),
            ("seed", isinstance(self.seed, int) and 0 <= self.seed < 2**64, "from 0 to 2**64 - 1"),
        ):
            if not is_valid:
                raise ValueError(f"{name} must be {expected}, got {getattr(self, name)}")


class _Sampler:
    """Holds the settings on the device, so that a step need not make them."""

    def __init__(self, sampling: Sampling, rows: int, width: int, device: torch.device) -> None:
        seeds = [[(sampling.seed + row) % 2**64] * width for row in range(rows)]
        self.seeds = torch.tensor(seeds, dtype=torch.uint64).view(torch.int64).to(device)
        floats = [sampling.temperature, sampling.top_p, sampling.min_p]
        self.temperature, self.top_p, self.min_p = torch.tensor(floats, dtype=torch.float32, device=device)
        self.top_k = torch.tensor(sampling.top_k, device=device)

    def __call__(self, logits: Tensor, rows: slice, positions: Tensor) -> Tensor:
        """A token for each of `positions` [rows, count]."""
        seeds = self.seeds[rows, : positions.shape[1]]
        return decodeops.sample(
            logits,
            seeds.flatten(),
            positions.flatten(),
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
        )


class _Progress:
    """A copy of a batch's state for the host, which waits for no step that is queued after it."""

    def __init__(self, *tensors: Tensor) -> None:
        self._copies = [each.to("cpu", non_blocking=True) for each in tensors]
        self._copied = (
            torch.cuda.current_stream(tensors[0].device).record_event() if tensors[0].is_cuda else None
        )

    def wait(self) -> list[Tensor]:
        if self._copied:
            self._copied.synchronize()
        return self._copies


class _Batch:
    """The device's side of a generation. A row's last token is in `history`, but not yet in the cache."""

    def __init__(
        self,
        model: Decoder,
        prompts: Prompts,
        max_new_tokens: int,
        speculation: Speculation | None,
        sampling: Sampling | None,
    ) -> None:
        self.model, self.speculation, device = model, speculation, model.device
        self.width = 1 + speculation.max_draft if speculation else 1
        self.sampler = sampling and _Sampler(sampling, len(prompts), self.width, device)
        columns = max(map(len, prompts)) + max_new_tokens + self.width
        padded = [[*prompt] + [0] * (columns - len(prompt)) for prompt in prompts]
        self.history = torch.tensor(padded, dtype=torch.int32, device=device)
        # The logit of each token in the history. A row with NaN or +inf has such a token chosen, so this
        # shows a failure without another pass over the vocabulary.
        self.chosen_logits = torch.zeros(self.history.shape, dtype=torch.float32, device=device)
        for row, prompt in enumerate(prompts):
            self._prefill(row, len(prompt))

        prompt_lengths = torch.tensor([[len(prompt)] for prompt in prompts], device=device)
        rows = torch.arange(len(prompts) + 1, device=device)
        positions = prompt_lengths + torch.arange(self.width, device=device)
        # One tensor, so that one addition moves them all. Each is [rows, width].
        self.cursor = torch.stack([positions, rows[:-1, None] * model.max_length + positions, positions + 1])
        self.positions, _, ends = self.cursor
        self.lengths, self.limits = ends[:, :1], prompt_lengths + max_new_tokens
        self.q_indptr = rows * self.width if speculation else None
        # Each step's counts lie in the column of its first token, so steps past the end can be left out.
        self.drafted, self.accepted = torch.zeros((2, *self.history.shape), dtype=torch.int64, device=device)

    def _prefill(self, row: int, length: int) -> None:
        """Rows go one at a time, which needs no padding and keeps each one's bits its own."""
        model = self.model
        for start in range(0, length, PREFILL_CHUNK):
            tokens = self.history[row, start : min(start + PREFILL_CHUNK, length)]
            at = Placement.span(range(row, row + 1), start, len(tokens), model.max_length, model.device)
            hidden = model.step(tokens, at)
        logits = model.head(hidden[-1:])
        if not logits.isfinite().all():
            raise _not_finite(model, f"prompt {row}")
        position = torch.tensor([[length]], device=model.device)
        self.history[row, length : length + 1] = self._choose(logits, slice(row, row + 1), position)

    def _choose(self, logits: Tensor, rows: slice, positions: Tensor) -> Tensor:
        """A position's randomness is its own, so a draft is accepted only if plain sampling would draw it."""
        return self.sampler(logits, rows, positions) if self.sampler else decodeops.argmax(logits)

    def step(self) -> None:
        self._predict(self.history.gather(1, self.positions[:, :1]))
        self.cursor += 1 if self.speculation is None else self.lengths < self.limits

    def progress(self) -> _Progress:
        """The history, its logits and its lengths, and with speculation `repeats`."""
        repeats = [self.repeats(self.speculation)] if self.speculation else []
        return _Progress(self.history, self.chosen_logits, self.lengths[:, 0], *repeats)

    def repeats(self, speculation: Speculation) -> Tensor:
        """Negative for a row unless a draft could have foretold its last token."""
        return decodeops.find_candidate_draft(self.history, self.lengths[:, 0], speculation.ngram + 1, 1)

    def step_with_drafts(self, speculation: Speculation) -> None:
        last = self.history.gather(1, self.positions[:, :1])
        drafts = decodeops.find_candidate_draft(self.history, self.lengths[:, 0], *speculation)
        predicted = self._predict(torch.cat([last, drafts.clamp(min=0)], dim=1))
        accepted = (drafts == predicted[:, :-1]).cumprod(dim=1).sum(dim=1, keepdim=True)
        self.drafted.scatter_(1, self.lengths, (drafts >= 0).sum(dim=1, keepdim=True))
        self.accepted.scatter_(1, self.lengths, accepted)
        # This is the rollback too: what lies past the cursor, in history and cache, is written again.
        self.cursor += torch.minimum(accepted + 1, self.limits - self.lengths)

    def _predict(self, tokens: Tensor) -> Tensor:
        """Runs tokens [rows, width] at the cursor, and writes the successor of each into the history."""
        rows, width = slice(len(tokens)), tokens.shape[1]
        positions, slots, ends = self.cursor[:, :, :width].contiguous()
        q_indptr = self.q_indptr if width > 1 else None
        at = Placement(rows, width, positions.view(-1), slots.view(-1), ends[:, -1].contiguous(), q_indptr)
        logits = self.model.head(self.model.step(tokens.view(-1), at))
        predicted = self._choose(logits, rows, ends).view_as(tokens)
        self.history.scatter_(1, ends, predicted)
        self.chosen_logits.scatter_(1, ends, logits.gather(1, predicted.view(-1, 1)).view_as(tokens).float())
        return predicted


class Generation:
    """An iterator over the tokens as they come: each item holds a list of new tokens for every prompt.

    It takes over the model's KV cache, and empties it first. It raises ValueError in place of a token whose
    logits are not finite.

    Args:
        model: Its cache needs a row for each prompt, with room for the new tokens and for a draft.
        prompts: Token ids. Their lengths may differ.
        max_new_tokens: The most that a row gets.
        end_tokens: A row stops after one of these. They are the model's by default.
        speculation: Verifies a draft in each step, while the text repeats itself.
            With a batch-invariant model, the tokens are the same.
        sampling: Draws the tokens at random. They are the likeliest by default.

    Attributes:
        tokens: Each row's new tokens so far.
        steps: The steps that were timed: all but the first one or two, which load the kernels.
        seconds: The time that the iterator spent on them.
    """

    def __init__(
        self,
        model: Decoder,
        prompts: Prompts,
        max_new_tokens: int,
        *,
        end_tokens: Collection[int] | None = None,
        speculation: Speculation | None = None,
        sampling: Sampling | None = None,
    ) -> None:
        if not 1 <= len(prompts) <= model.batch_size:
            raise ValueError(f"the model takes from 1 to {model.batch_size} prompts, got {len(prompts)}")
        if isinstance(end_tokens, int):
            raise TypeError(f"end_tokens must be a collection of token ids, got {end_tokens}")
        if not isinstance(speculation, Speculation | None) or not isinstance(sampling, Sampling | None):
            raise TypeError(f"needs a Speculation and a Sampling or None, got {speculation=} and {sampling=}")
        for prompt in prompts:
            if isinstance(prompt, int):
                raise TypeError("prompts must hold a list of token ids for each prompt, got the ids alone")
            model.check_tokens(prompt)
            check_room(len(prompt), max_new_tokens, speculation, model.max_length)
        model.clear_kv_cache()
        self._model, self._epoch = model, model.cache_epoch
        self._batch = _Batch(model, prompts, max_new_tokens, speculation, sampling)
        self._starts, self._max_new_tokens = [len(prompt) for prompt in prompts], max_new_tokens
        self._end_tokens = set(model.config.end_tokens if end_tokens is None else end_tokens)
        self.tokens: list[list[int]] = [[] for _ in prompts]
        self.steps, self.seconds, self._timed_tokens = 0, 0.0, 0
        self._failed_at: str | None = None

        # By whether it drafts. Kernels must be loaded before a capture, so the first of each kind is eager.
        self._steps: dict[bool, Callable[[], None]] = {False: self._batch.step}
        if speculation:
            self._steps[True] = functools.partial(self._batch.step_with_drafts, speculation)
        for step in list(self._steps.values())[: max_new_tokens - 1]:
            step()
        if max_new_tokens > 1 + len(self._steps) and model.device.type == "cuda":
            self._steps = {drafts: _captured(step, model.device) for drafts, step in self._steps.items()}
        self._drafts, self._steps_per_read = False, FIRST_STEPS_PER_READ if speculation else STEPS_PER_READ
        self._steps_ahead = 0  # Queued since the last read
        self._unread = self._read(self._batch.progress())

    def __iter__(self) -> Iterator[list[list[int]]]:
        return self

    def __next__(self) -> list[list[int]]:
        while not any(self._unread):
            if self._failed_at:
                raise _not_finite(self._model, self._failed_at)
            if not self._tokens_left():
                raise StopIteration
            self._run()
        news, self._unread = self._unread, []
        return news

    @property
    def tokens_per_second(self) -> float:
        """Of all rows together, over the timed steps."""
        return self._timed_tokens / self.seconds if self.steps else math.nan

    def draft_counts(self) -> tuple[int, int]:
        """How many drafted tokens the model agreed with, and how many there were."""
        spans = [slice(start, start + len(new)) for start, new in zip(self._starts, self.tokens, strict=True)]
        accepted, drafted = (
            sum(int(row[span].sum()) for row, span in zip(counts.cpu(), spans, strict=True))
            for counts in (self._batch.accepted, self._batch.drafted)
        )
        return accepted, drafted

    def _tokens_left(self) -> int:
        rows = [new for new in self.tokens if new[-1] not in self._end_tokens]
        return max((self._max_new_tokens - len(new) for new in rows), default=0)

    def _run(self) -> None:
        if self._model.cache_epoch != self._epoch:
            raise RuntimeError("this generation cannot go on: something else has used the model's KV cache")
        started = time.perf_counter()
        is_queued = self._model.device.type == "cuda"
        needed = math.ceil(self._tokens_left() / (self._batch.width if self._drafts else 1))
        steps = min(self._steps_per_read if is_queued else 1, needed)
        for _ in range(steps - self._steps_ahead):
            self._steps[self._drafts]()
        progress = self._batch.progress()
        self._steps_ahead = int(is_queued and needed > steps)  # Keeps the GPU busy while the host reads
        if self._steps_ahead:
            self._steps[self._drafts]()
        self._steps_per_read = min(2 * self._steps_per_read, STEPS_PER_READ)
        self._unread = self._read(progress)
        self.steps += steps
        self.seconds += time.perf_counter() - started
        self._timed_tokens += sum(map(len, self._unread))

    def _read(self, progress: _Progress) -> list[list[int]]:
        """Takes each row's new tokens up to its first end token or failure, and decides whether to draft."""
        history, logits, lengths, *repeats = progress.wait()
        if repeats and bool(repeats[0].max() >= 0) != self._drafts:
            self._drafts, self._steps_per_read = not self._drafts, FIRST_STEPS_PER_READ
        news, rows = [], zip(self._starts, lengths.tolist(), self.tokens, strict=True)
        for row, (start, length, known) in enumerate(rows):
            count = len(known)
            span = slice(start + count, length)
            for token, logit in zip(history[row, span].tolist(), logits[row, span].tolist(), strict=True):
                if known and known[-1] in self._end_tokens:
                    break
                if not math.isfinite(logit):
                    self._failed_at = f"prompt {row}, after {len(known)} new tokens,"
                    break
                known.append(token)
            news.append(known[count:])
        return news


def generate(
    model: Decoder,
    prompts: Prompts,
    max_new_tokens: int,
    *,
    end_tokens: Collection[int] | None = None,
    speculation: Speculation | None = None,
    sampling: Sampling | None = None,
) -> list[list[int]]:
    """Runs a `Generation` to its end, and returns each prompt's new tokens, an end token included."""
    generation = Generation(
        model, prompts, max_new_tokens, end_tokens=end_tokens, speculation=speculation, sampling=sampling
    )
    for _ in generation:
        pass
    return generation.tokens


def check_room(
    prompt_length: int,
    max_new_tokens: int,
    speculation: Speculation | None,
    limit: int,
    of: str = "a KV cache",
) -> int:
    """The length of cache that a prompt needs, or ValueError if that is above the limit."""
    if prompt_length < 1:
        raise ValueError("a prompt must have at least one token, got none")
    if max_new_tokens < 1:
        raise ValueError(f"max_new_tokens must be at least 1, got {max_new_tokens}")
    if speculation and min(speculation) < 1:
        raise ValueError(f"needs ngram and max_draft of at least 1, got {speculation}")
    needed = prompt_length + max_new_tokens + (speculation.max_draft if speculation else 0)
    if needed > limit:
        draft = f" and a draft of {speculation.max_draft}" if speculation else ""
        raise ValueError(
            f"a prompt of {prompt_length} tokens, with {max_new_tokens} new ones{draft}, "
            f"does not fit {of} of {limit}"
        )
    return needed


def _not_finite(model: Decoder, where: str) -> ValueError:
    cause = "the weights hold NaN or infinity"
    if model.embedding.dtype == torch.float16:
        cause += ", or the activations overflow float16: load the model in bfloat16"
    return ValueError(f"the logits of {where} are not finite: {cause}")


def _captured(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=_capture_stream(device)):
        step()
    return graph.replay


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures: a GEMV of many rows calls cuBLAS, which keeps a workspace for each stream."""
    return torch.cuda.Stream(device)
