"""What the benchmark makes of results: losses are never hidden, wrong answers never count, none is lost."""

from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from benchmark import chart, losses, report, tables
from benchmark.case import Suite
from benchmark.results import OURS, CaseResult, FamilyResult, Measurement, Run, SuiteResult, path_of


def case(name, ours, column="", run="1", **others):
    """A contender is a time, or else a measurement."""
    given = {OURS: ours, **others}
    measurements = {
        who: x if isinstance(x, Measurement) else Measurement("ok", "", x) for who, x in given.items()
    }
    return CaseResult(name, column, 23_500_000, 0, 5, run, measurements)


def run(began):
    return Run(began, "GPU", "python -m benchmark", {"torch": "2"}, {"CUDA_MODULE_LOADING": "EAGER"})


def made_up_family():
    wins = [
        case("won", 10, "1 row", slow=40, careless=Measurement("wrong", "", 2)),
        case("tied", 10, "2 rows", slow=9.97, lazy=Measurement("not built")),
        case("long", Measurement("refused", "too long"), "9 rows", slow=1),
    ]
    lost = [
        case("near", 10, slow=9.8),
        case("far", 10, slow=20, fast=Measurement("ok", "", 2, untimed="fused: not built")),
        case("broken", Measurement("wrong", "an error of 0.5")),
    ]
    suites = [
        SuiteResult("a", "Wins & ties", True, cases=wins),
        SuiteResult("b", "Loses", cases=lost),
        SuiteResult("c", "Wins quietly", cases=[case("small", 2, slow=3)]),
        SuiteResult("d", "Variant", variant_of="a", cases=[case("won", 15, "1 row")]),
    ]
    return FamilyResult("Linear layers", suites, [run("1")])


def rows(text):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if "x |" in line]


def test_every_loss_and_every_gap_is_listed():
    text = losses.section([made_up_family()])
    assert (
        "Of the 5 cases that both decodeops and a peer run, a peer is faster in 2, and in 1 of them" in text
    )
    assert "Peers run 1 more case that decodeops does not" in text
    assert "Wins & ties: in 1 of 3 cases decodeops has no time (refused: too long)" in text
    assert "Wins & ties: in 1 of 3 cases lazy has no time (not built)" in text
    assert "Loses: in 1 of 3 cases decodeops has no time (wrong: an error of 0.5)" in text
    assert "Loses: in 1 of 3 cases fast has no time for some of its settings" in text
    every_loss = rows(losses.every_loss([made_up_family()]))
    assert every_loss == [["Loses", "far", "0.20x", "fast"], ["Loses", "near", "0.98x", "slow"]]


def test_the_summary_has_means_by_column_and_says_what_they_leave_out():
    assert rows(tables.summary(made_up_family())) == [
        ["Loses", "0.44x (2 of 3)", "0.20x", "2 of 3", "far, to fast", "50%", "slow, fast"],
        ["Wins quietly", "1.50x", "1.50x", "", "", "250%", "slow"],
        ["Wins & ties", "4.00x", "1.00x", "refused", "2.00x (2 of 3)", "1.00x", "50%", "slow"],
        ["Variant", "1.50x", "1.50x", "1.50x"],
    ]


def test_a_variant_that_loses_to_a_peer_says_so():
    family = made_up_family()
    family.suites[3].cases = [case("won", 15, "1 row", fast=12)]
    assert rows(tables.summary(family))[-1][-2:] == ["1 of 1", "won, to fast"]


def test_small_families_share_a_table_and_keep_their_losses():
    large = made_up_family()
    small = [FamilyResult("First", [large.suites[1]]), FamilyResult("Second", [large.suites[2]])]
    own, shared = tables.overview([small[0], large, small[1]]).split("\n\n### Other ops")
    assert own == tables.summaries([large])
    assert rows(shared) == [
        ["First", "Loses", "0.44x (2 of 3)", "0.20x", "2 of 3", "far, to fast", "50%", "slow, fast"],
        ["Second", "Wins quietly", "1.50x", "1.50x", "", "", "250%", "slow"],
    ]
    assert "Other ops" not in tables.overview([large])


def test_a_rate_is_in_the_unit_of_the_bound():
    family = made_up_family()
    family.suites[2].cases[0].flops, family.suites[2].cases[0].bound_microseconds = 8e9, 10
    by_name = {row[0]: row for row in reversed(rows(tables.page([family])))}
    assert "2350 GB/s" in by_name["won"]
    assert "4000 TFLOPS" in by_name["small"]


def test_the_chart_shows_the_headlines_and_the_worst_suites():
    svg = ElementTree.fromstring(chart.svg([made_up_family()]))
    labels = {text.text: float(text.get("x")) for text in svg.findall("{*}text")}
    assert {"Wins & ties", "2.00x", "Loses", "0.44x", "0.20x"} <= labels.keys()
    assert "Wins quietly" not in labels
    dots = [float(dot.get("cx")) for dot in svg.findall("{*}circle")]
    assert len(dots) == 4
    assert dots[0] == labels["4x"]
    assert labels["0.125x"] < dots[3] < labels["0.25x"]


def test_stored_results_reach_the_readme_with_their_settings_kept(tmp_path):
    family = made_up_family()
    family.save(path_of("linear", tmp_path))
    assert FamilyResult.load(family.title, path_of("linear", tmp_path)) == family
    files = report.generated_files(tmp_path)
    assert ["Wins & ties", "4.00x", "1.00x", "refused"] in rows(files[report.README])
    assert "No run has been stored of `attention`, `latent`" in files[report.PAGE]


def test_a_damaged_file_is_named(tmp_path):
    path = path_of("linear", tmp_path)
    made_up_family().save(path)
    path.write_text(path.read_text() + "<<<<<<< HEAD\n")
    with pytest.raises(SystemExit, match=r"linear\.jsonl, line 14, is not a benchmark's result"):
        FamilyResult.load("", path)


def test_a_new_run_replaces_whole_cases_and_keeps_the_others():
    def family(began, *cases):
        return FamilyResult("", [SuiteResult("a", "A", cases=list(cases))], [run(began)])

    suites = [Suite("a", "A", [SimpleNamespace(name=name) for name in ("x", "y")], ())]
    stored = family("1", case("y", 1, peer=2), case("x", 1, peer=2), case("no longer a case", 1))
    merged = stored.merged(family("2", case("y", 3, run="2")), suites)
    assert merged.suites[0].cases == [case("x", 1, peer=2), case("y", 3, run="2")]
    assert merged.runs == [run("1"), run("2")]
    assert merged.merged(family("3", case("x", 4, run="3")), suites).runs == [run("2"), run("3")]


def test_a_run_of_ours_alone_is_compared_with_the_stored_peers():
    ours = FamilyResult("", [SuiteResult("a", "A", cases=[case("won", 5), case("new", 5)])])
    ours.borrow_peers(made_up_family())
    assert [each.speedup for each in ours.suites[0].cases] == [8, None]
