"""`decodeops quantize` writes a folder that every reader loads, or writes nothing."""

import re

import pytest
import torch

from decodeops import cli, models
from decodeops.linear.recipe import Rounding
from support import backends
from support.models import random_tokens
from support.pretrained import assert_near, load, load_stock, small_model

DecodeopsConfig = pytest.importorskip("decodeops.integrations.transformers").DecodeopsConfig


def quantize(source, folder, *options, device="cpu"):
    return cli.main(["quantize", str(source), str(folder), "--device", device, *options])


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def source(tmp_path):
    small_model("qwen2").bfloat16().save_pretrained(tmp_path / "source")
    return tmp_path / "source"


@backends.on_public_ops
@pytest.mark.parametrize(
    ("family", "stacked", "weights"),
    [("qwen2", False, weights) for weights in ("int4", "nvfp4", "fp8")]
    + [("qwen3_moe", stacked, weights) for stacked in (False, True) for weights in ("int4", "fp8")],
)
def test_every_reader_gets_the_model_that_quantising_at_load_gives(
    backend, tmp_path, family, stacked, weights
):
    source, folder, tokens = tmp_path / "source", tmp_path / "new" / "packed", random_tokens(1, 12)
    small_model(family).bfloat16().save_pretrained(
        source, max_shard_size="80KB", save_original_format=not stacked
    )
    assert quantize(source, folder, "--format", weights, device=backend.device) == 0
    model = load(source, quantization_config=DecodeopsConfig(weights))
    assert_near(load(folder), model, 0 if backend.device == "cpu" else 0.04)  # A GPU divides differently

    logits, expected = models.load(folder, 1, 16, device="cpu")(tokens), load(folder)(tokens).logits.detach()
    assert ((logits - expected).norm(dim=2) / expected.norm(dim=2)).median() < 0.04
    if not stacked:
        assert_near(load_stock(folder), model, 0.15 if weights == "fp8" else 0.06)


def test_experts_that_transformers_would_misread_are_not_written(tmp_path, capsys):
    small_model("qwen3_moe").bfloat16().save_pretrained(tmp_path / "source")
    assert quantize(tmp_path / "source", tmp_path / "packed", "--format", "nvfp4") == 1
    assert "experts cannot be saved in NVFP4" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_it_reports_its_work_and_keeps_the_tokenizer(source, tmp_path, capsys):
    (source / "chat_template.jinja").write_text(template := "{{ '你好' }}", encoding="utf-8")
    assert quantize(source, tmp_path / "packed", "--skip", "*.0.*.o_proj", "--symmetric") == 0
    err = capsys.readouterr().err
    assert "Quantising" in err
    assert "(skipped): model.layers.0.self_attn.o_proj" in err
    assert "13 matrices in INT4 in groups of 64;" in err
    assert (tmp_path / "packed" / "chat_template.jinja").read_text(encoding="utf-8") == template


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt(), 130), (OSError("the disk is full"), 1)])
def test_a_run_that_breaks_off_changes_nothing(source, tmp_path, monkeypatch, error, status):
    def fail(*args):
        raise error

    assert quantize(source, tmp_path / "old") == 0
    before = contents(tmp_path)
    monkeypatch.setattr(Rounding, "round", fail)
    assert quantize(source, tmp_path / "old", "--overwrite") == status
    assert quantize(source, tmp_path / "new") == status
    assert contents(tmp_path) == before


def test_it_replaces_only_a_quantised_model_and_only_when_asked(source, tmp_path, capsys):
    def assert_refused(message, *arguments):
        before = contents(tmp_path)
        assert quantize(*arguments) == 1
        assert re.search(f"decodeops quantize: .*{message}", capsys.readouterr().err)
        assert contents(tmp_path) == before

    folder = tmp_path / "packed"
    small_model("qwen2").save_pretrained(tmp_path / "floats")
    assert quantize(source, folder) == 0
    assert_refused("not empty", source, folder)
    assert_refused("holds the model", source, source, "--overwrite")
    assert_refused("holds the model", source, tmp_path, "--overwrite")
    assert_refused("holds no quantised model", source, tmp_path / "floats", "--overwrite")
    assert_refused("is a file", source, source / "config.json", "--overwrite")
    assert_refused("quantised already", folder, tmp_path / "again")
    assert_refused("skip must", source, tmp_path / "again", "--skip", "nothing")
    assert_refused("INT4's", source, tmp_path / "again", "--format", "fp8", "--search")
    (folder / "notes.txt").write_text("mine")
    assert_refused("notes.txt", source, folder, "--overwrite")
    (folder / "notes.txt").unlink()
    assert quantize(source, folder, "--overwrite", "--format", "fp8") == 0
    assert load(folder).model.layers[0].mlp.up_proj.codes.dtype == torch.float8_e4m3fn


def test_a_weight_that_is_not_finite_is_named(tmp_path, capsys):
    model = small_model("qwen2")
    model.model.layers[1].mlp.up_proj.weight[3, 3] = torch.nan
    model.save_pretrained(tmp_path / "source")
    assert quantize(tmp_path / "source", tmp_path / "packed") == 1
    assert "layers.1.mlp.up_proj" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
