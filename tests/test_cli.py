"""`decodeops check`, and what all commands share."""

import re
import subprocess
import sys

import pytest
import torch

import decodeops
from decodeops import check, cli
from support import backends
from support.registry import OPS


@backends.on("reference", "cuda")
def test_check_passes_and_covers_every_op(backend, capsys):
    assert cli.main(["check", "--device", backend.device]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert sorted(words[0] for words in lines if words[1:] == ["ok"]) == OPS
    assert {"decodeops", "torch", "architectures", "device", "vllm", "sglang"} <= {
        words[0] for words in lines if words
    }


@pytest.mark.parametrize("op", OPS)
def test_check_fails_when_an_op_is_wrong(op, monkeypatch, capsys):
    right = getattr(decodeops, op)

    def wrong(**args):
        results = right(**args)
        first = (
            next(iter(args.values()))
            if results is None
            else results[0]
            if type(results) is tuple
            else results
        )
        first[0] = first[1]
        return results

    monkeypatch.setattr(decodeops, op, wrong)
    monkeypatch.setattr(check, "_ENGINES", {})  # Importing one takes many seconds
    assert cli.main(["check", "--device", "cpu"]) == 1
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines() if "FAILED" in line] == [op]


@pytest.mark.parametrize(
    ("has_entry_point", "allowed", "verdict"),
    [
        (False, "decodeops", "does not register: decodeops has no entry points"),
        (True, "other", "does not register: VLLM_PLUGINS does not list decodeops"),
        (True, "other, decodeops", "does not register: ImportError: too old"),
    ],
)
def test_check_says_why_a_plugin_does_not_register(tmp_path, monkeypatch, has_entry_point, allowed, verdict):
    (tmp_path / "vllm.py").write_text("raise ImportError('too old')")
    (tmp_path / "vllm-9.9.dist-info").mkdir()
    (tmp_path / "vllm-9.9.dist-info" / "METADATA").write_text("Name: vllm\nVersion: 9.9\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("VLLM_PLUGINS", allowed)
    monkeypatch.setattr(check.metadata, "entry_points", lambda **_: [object()] * has_entry_point)
    assert check._describe_engine("vllm").startswith(f"9.9: the plugin {verdict}")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_check_says_when_there_is_no_gpu(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["check", "--device", "cuda"])
    assert "no CUDA GPU" in capsys.readouterr().err


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"decodeops {decodeops.__version__}\n"


@pytest.mark.parametrize(("device", "message"), [("cuda:2", "the last GPU .* cuda:1"), ("gpu", "cuda:N")])
def test_a_device_that_is_not_there_is_refused(device, message, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["check", "--device", device])
    assert re.search(message, capsys.readouterr().err)


@pytest.mark.cuda
def test_check_runs_on_the_last_gpu():
    assert cli.main(["check", "--device", f"cuda:{torch.cuda.device_count() - 1}"]) == 0


def test_the_package_runs_as_a_program():
    result = subprocess.run(
        [sys.executable, "-m", "decodeops", "check"], capture_output=True, text=True, check=True
    )
    assert ("kernels were not run" in result.stdout) != torch.cuda.is_available()


def test_a_closed_pipe_ends_the_program_quietly():
    command = [sys.executable, "-u", "-m", "decodeops", "check", "--device", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert b"BrokenPipe" not in process.stderr.read()
    assert process.returncode == 141
