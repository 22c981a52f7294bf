"""What the benchmarks of servers and whole steps measure, store and publish."""

import json
import os
import pkgutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from benchmark import provenance
from benchmark.conditions import NOT_MEASURED, Conditions
from benchmark.results import OURS
from benchmark.serving import __main__ as serving_command
from benchmark.serving import measure
from benchmark.serving import report as serving_report
from benchmark.serving.results import ServingRun, saved_runs
from benchmark.serving.server import Answer
from benchmark.serving.workload import PREFILLS, uniform_batch
from benchmark.step import report as step_report
from benchmark.step.results import FILE_NAME, Share, Speculated, Step, StepRun

SHAPE = "Llama-3.1-8B"
CONDITIONS = Conditions("2000-01-01", "GPU", {"vllm": "1.0"}, "", {})


class ClockedServer:
    """By its own clock a request takes 50 ms, a step 3 ms, and a prompt that it has not seen 100 ms."""

    def __init__(self):
        self.seconds, self.seen = 0.0, set()

    def generate(self, prompts, count):
        new = set(map(tuple, prompts)) - self.seen
        self.seen |= new
        self.seconds += 0.05 + 0.003 * count + 0.1 * len(new)
        return [Answer([0] * count, []) for _ in prompts]


def test_a_step_holds_no_prefill_and_a_prefill_is_never_cached(monkeypatch):
    server, (prefill,) = ClockedServer(), PREFILLS["int4"]
    monkeypatch.setattr(measure, "time", SimpleNamespace(perf_counter=lambda: server.seconds))
    measure.warm_up(server, SHAPE, [], [prefill])
    assert measure.in_turn(measure.step_times, {"a": server}, SHAPE, uniform_batch(8), 2) == {"a": [3, 3]}
    assert measure.in_turn(measure.prefill_times, {"a": server}, SHAPE, prefill, 2) == {"a": [453, 453]}


@pytest.fixture
def run_fake_vllm(tmp_path, monkeypatch):
    fake = Path(__file__).parent / "support" / "fake_vllm.py"
    (tmp_path / "vllm").write_text(f'#!/bin/sh\nexec "{sys.executable}" "{fake}" "$@"\n')
    (tmp_path / "vllm").chmod(0o755)
    (tmp_path / "vllm-9.9.dist-info").mkdir()
    (tmp_path / "vllm-9.9.dist-info" / "METADATA").write_text("Name: vllm\nVersion: 9.9\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("DECODEOPS_SERVER_FLAGS", "--extra 7")
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM", "0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "GPU")
    monkeypatch.setattr(provenance, "driver_version", lambda: "580")
    folders = ["--out", str(tmp_path), "--logs", str(tmp_path / "logs")]

    def run(*flags):
        monkeypatch.setattr(sys, "argv", ["", "vllm", "--weights", "int4", "--rounds", "1", *folders, *flags])
        serving_command.main()

    return run


def test_a_speculating_run_is_stored_apart_with_graphs_for_its_drafts(tmp_path, run_fake_vllm):
    run_fake_vllm("--drafts", "3")
    (run,) = saved_runs(tmp_path)
    assert (tmp_path / "serving" / f"vllm-{SHAPE}-int4-3-drafts.json").exists() and not run.prefills
    assert "INT4, 3 drafts" in (page := serving_report.section(tmp_path)) and "PYTHONPATH" not in page
    for command in run.commands.values():
        assert "--cudagraph-capture-sizes 4 32 128 512" in " ".join(command)
        config = SimpleNamespace(**json.loads(command[command.index("--speculative-config") + 1]))
        proposer = pkgutil.resolve_name(config.model)(SimpleNamespace(speculative_config=config))
        assert list(map(len, proposer.propose([[7], [], [8]], None, None, slot_mappings=None))) == [3, 0, 3]


def test_a_shortened_run_says_so(tmp_path, run_fake_vllm):
    run_fake_vllm("--weights", "bf16", "--layers", "4", "--batches", "8", "64")
    (run,) = saved_runs(tmp_path)
    assert list(run.steps) == ["batch 8", "trace64"] and "bf16, 4 layers" in serving_report.section(tmp_path)
    assert (tmp_path / "serving" / f"vllm-{SHAPE}-bf16-4-layers.json").exists()
    assert json.loads((tmp_path / "logs" / "vllm-bf16" / "config.json").read_text())["num_hidden_layers"] == 4
    for flags in (["--layers", "0"], ["--batches", "64"]):
        with pytest.raises(SystemExit):
            run_fake_vllm(*flags)


def test_a_run_of_stock_servers_is_stored_apart_and_is_none_of_the_plugins(tmp_path, run_fake_vllm):
    run_fake_vllm("--stock-only", "--batches", "1", "8")
    (run,) = saved_runs(tmp_path)
    assert list(run.commands) == ["default", "Marlin"] and not run.prefills
    assert (tmp_path / "serving" / f"vllm-{SHAPE}-int4-stock.json").exists()
    assert serving_report.section(tmp_path) == NOT_MEASURED and not serving_report.losses(tmp_path)


def test_a_run_is_stored_with_its_flags_environment_and_versions(tmp_path, run_fake_vllm):
    run_fake_vllm()
    (run,) = saved_runs(tmp_path)
    assert list(run.steps) == ["batch 1", "batch 8", "batch 32", "batch 128"]
    assert run.conditions.command.startswith("python -m benchmark.serving vllm --weights int4 --rounds 1")
    for setting, command in run.commands.items():
        started = (tmp_path / "logs" / f"vllm-int4-{setting}" / "server.log").read_text().splitlines()[0]
        assert started.replace("'", "") == " ".join(command)
    page = serving_report.section(tmp_path)
    for fact in ["vLLM 9.9", "--extra 7", "VLLM_USE_DEEP_GEMM=0", "VLLM_HOST_IP=127.0.0.1"]:
        assert fact in page
    assert "Marlin adds `--linear-backend marlin`" in page
    assert "decodeops adds `DECODEOPS=1`" in page and "Humming" not in page


def test_a_mixture_is_timed_in_fp8_blocks_against_the_settings_that_apply(tmp_path, run_fake_vllm):
    run_fake_vllm("--shape", "Qwen3-30B-A3B", "--weights", "fp8", "--stock", "Marlin", "Humming")
    (run,) = saved_runs(tmp_path)
    assert list(run.commands) == [OURS, "default", "Humming"] and "--moe-backend" in run.commands["Humming"]
    config = json.loads((tmp_path / "logs" / "vllm-fp8" / "config.json").read_text())
    assert config["quantization_config"]["weight_block_size"] == [128, 128]
    assert "Qwen3-30B-A3B, FP8" in serving_report.section(tmp_path)


@pytest.fixture
def stored(tmp_path):
    steps = {
        "batch 1": {OURS: [2, 2, 50], "default": [5, 5, 5], "Marlin": [3, 3, 3]},
        "batch 8": {OURS: [5], "default": [4], "Marlin": [6]},
    }
    prefills = {"long": {OURS: [100], "default": [900]}}
    ServingRun("vllm", SHAPE, "int4", CONDITIONS, {OURS: ["vllm"]}, steps, prefills).save(tmp_path)
    ours = [
        Step(SHAPE, batch, time, 9, [Share("All", time, 1)]) for batch, time in [(1, 1.5), (8, 8), (9, 9)]
    ]
    ours[0].separate_milliseconds, ours[0].long_milliseconds, ours[0].long_separate_milliseconds = 1.8, 4, 3
    story = Speculated("Story", False, 10, 100, 70, 0, 5, True)
    StepRun(CONDITIONS, "Tiny", ours, [story]).save(tmp_path / FILE_NAME)
    return tmp_path


def test_the_headline_is_against_the_best_stock_setting_with_prefill_apart(stored):
    _, steps, prefills = serving_report.headline(stored).split("\n\n")
    assert [cell.strip() for cell in steps.splitlines()[-1].split("|")[2:-1]] == [
        "1.50x (2.0 ms)",
        "0.80x (5.0 ms)",
    ]
    assert prefills.startswith("Prefill")
    assert "9.00x" in prefills


def test_a_bare_loop_beside_a_server_is_called_that(stored):
    assert "1.50 ms" in (headline := step_report.headline(stored))
    assert "3.00 ms in stock vLLM 1.0. That compares a bare decode loop with a whole server" in headline
    columns, _, first, _, unmatched = step_report.section(stored).splitlines()[:5]
    assert columns.endswith("Whole server over bare loop |")
    assert first.endswith(" 2.00x |")
    assert "x |" not in unmatched


def test_every_loss_is_listed(stored):
    assert serving_report.losses(stored) == [
        f"The plugin in vLLM 1.0, {SHAPE}, INT4, a decode step of batch 8: 0.80x against stock."
    ]
    assert step_report.losses(stored) == [
        f"A step of {SHAPE} in int4 at batch 1 and 32,000 tokens: 0.75x against the separate kernels.",
        f"A step of {SHAPE} in int4 at batch 8: 0.50x against vLLM 1.0.",
        'Speculation on "Story": 0.70x against plain decoding.',
    ]


@pytest.mark.parametrize("report", [serving_report, step_report])
def test_without_a_run_nothing_is_claimed(report, tmp_path):
    assert report.headline(tmp_path) == report.section(tmp_path) == NOT_MEASURED
    assert report.losses(tmp_path) == []
