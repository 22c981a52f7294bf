"""What the benchmark's report makes of results: losses are never hidden, and wrong answers never count."""

from xml.etree import ElementTree

from benchmark import chart, losses
from benchmark.results import FLOOR, OURS, CaseResult, Measurement, Run, SuiteResult
from benchmark.serving.results import ServingRun
from benchmark.step import results as step_results


def case(name, ours, **others):
    """Times are (back to back, spaced)."""
    times = {OURS: ours, FLOOR: (1, 1), **others}
    return CaseResult(name, 0, {contender: Measurement("ok", "", *time) for contender, time in times.items()})


def made_up_run():
    wins = case("won", (10, 10), slow=(40, 40))
    wins.measurements["careless"] = Measurement("wrong", "", 2, 2)
    broken = CaseResult("broken", 0, {OURS: Measurement("wrong", "an error of 0.5")})
    lost = [case("near", (10, 10), slow=(9, 9)), case("far", (10, 10), slow=(20, 20), fast=(2, 2)), broken]
    suites = [
        SuiteResult("a", "Wins & ties", True, cases=[wins, case("tied", (10, 10), slow=(9.97, 10))]),
        SuiteResult("b", "Loses", False, cases=lost),
        SuiteResult("c", "Loses spaced", False, cases=[case("small", (2, 5), slow=(3, 4))]),
    ]
    return Run("2000-01-01", "GPU", {}, suites)


def test_every_kind_of_loss_is_listed():
    steps = [step_results.Step("Tiny", 1, engine, time) for engine, time in [(OURS, 2), ("vllm", 1)]]
    serving = ServingRun("vllm", "1", "bf16", "", "", {"trace64": {OURS: [4], "default": [3]}})
    text = losses.section(made_up_run(), step_results.Run("", steps=steps), [serving])
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if "x |" in line]
    assert rows == [
        ["Loses", "2 of 3", "0.20x", "far", "fast"],
        ["Loses spaced", "1 of 1", "0.80x", "small", "slow"],
    ]
    assert "Of the 5 cases that a peer can run, a peer is faster in 2" in text
    assert "Loses, broken: no time (wrong: an error of 0.5)" in text
    assert "Tiny at batch 1: 0.50x against vllm" in text
    assert "trace64: 0.75x against stock" in text


def test_the_chart_shows_the_headlines_and_the_worst_suites():
    svg = ElementTree.fromstring(chart.svg(made_up_run()))
    labels = {text.text: float(text.get("x")) for text in svg.findall("{*}text")}
    assert {"Wins & ties", "2.00x", "Loses", "0.42x"} <= labels.keys()
    assert "Loses spaced" not in labels
    dots = [float(dot.get("cx")) for dot in svg.findall("{*}circle")]
    assert len(dots) == 4
    assert dots[0] == labels["4x"]
    assert labels["0.125x"] < dots[3] < labels["0.25x"]
