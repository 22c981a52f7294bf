"""The element-by-element comparison with float64."""

from dataclasses import dataclass

import torch


def roundoff(dtype):
    return torch.finfo(dtype).eps / 2


def ulp(values, dtype):
    info = torch.finfo(dtype)
    return info.eps * values.abs().clamp(min=info.tiny).log2().floor().exp2()


@dataclass
class Expected:
    """A result of `dtype` within one ulp plus `slack` of `value`, or equal to it if there is no slack.

    NaN and infinities must match as they are.
    """

    name: str
    value: torch.Tensor
    dtype: torch.dtype
    slack: torch.Tensor | None = None

    def check(self, result):
        assert (result.dtype, result.shape) == (self.dtype, self.value.shape), self.name
        actual, value = result.to(self.value.device).double(), self.value.double()
        allowed = torch.zeros_like(value) if self.slack is None else ulp(value, self.dtype) + self.slack
        same = (actual == value) | (actual.isnan() & value.isnan())
        wrong = ~(same | (value.isfinite() & actual.isfinite() & ((actual - value).abs() <= allowed)))
        if wrong.any():
            places = wrong.nonzero()
            excess = ((actual - value).abs() / allowed).nan_to_num(nan=torch.inf)[wrong]
            worst = tuple(places[excess.argmax()].tolist())
            raise AssertionError(
                f"{self.name}: {len(places)} of {wrong.numel()} elements are wrong, at indices from "
                f"{places.amin(0).tolist()} to {places.amax(0).tolist()}. The worst, at {list(worst)}, is "
                f"{actual[worst]:.9g} and should be {value[worst]:.9g} +- {allowed[worst]:.3g}"
            )


@dataclass
class OneOf:
    """A result that, as a whole, meets any one of several expectations."""

    choices: list[Expected]

    def check(self, result):
        failures = []
        for choice in self.choices:
            try:
                return choice.check(result)
            except AssertionError as failure:
                failures.append(str(failure))
        raise AssertionError("\nNor is it the alternative. ".join(failures))


def one_of(choices):
    return choices[0] if len(choices) == 1 else OneOf(choices)
