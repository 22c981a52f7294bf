"""The manual is true: its examples run, its signatures are the registry's, and its figures the results'."""

import ast
import importlib.util
import re
import shlex
import subprocess
import sys

import pytest
import torch

from benchmark import report
from decodeops import cli
from support.backends import ROOT
from support.compression import compress, preset
from support.models import REAL_MODEL, random_model, random_tokens, real_checkpoint
from support.registry import OPS, schema

README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, *sorted(DOCS.rglob("*.md"))]
# What a signature means by <fusions>.
FUSIONS = {"norm_weight", "norm_eps", "gated", "residual", "activation", "gate_limit", "gate_layout"}
ELISION = re.compile(r", (<[^>]*>|\.\.\.)")


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language):
    """Each is padded, so that tracebacks give the page's line numbers."""
    text = text_of(page)
    return [
        "\n" * text.count("\n", 0, block.start(2)) + block[2]
        for block in re.finditer(r"^```(\w*)\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)
        if block[1] == language
    ]


def run_blocks(page, language, **variables):
    """A page's blocks share their variables."""
    for block in blocks(page, language):
        exec(compile(block, str(page), "exec"), variables)
    return variables


def each_page(pages=PAGES):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@each_page([page for page in PAGES if blocks(page, "python")])
def test_examples_run(page):
    preamble = run_blocks(DOCS / "ops.md", "python") if page.parent.name == "ops" else {}
    run_blocks(page, "python", **preamble)


def test_the_readmes_example_needs_no_other_import():
    subprocess.run([sys.executable, "-c", blocks(README, "python")[0]], check=True)


def test_examples_that_need_a_model_have_a_test_below():
    """They are marked `py`, which renders as `python` does."""
    assert [page.name for page in PAGES if blocks(page, "py")] == [
        "generation.md",
        "linear.md",
        "transformers.md",
    ]


@each_page([DOCS / "generation.md", DOCS / "transformers.md"])
def test_the_examples_of_generation(page, capsys):
    block = blocks(page, "py")[0]
    exec(block.replace(REAL_MODEL, real_checkpoint().name), {})
    assert "Paris" in capsys.readouterr().out


def test_the_example_of_loading_a_checkpoint(tmp_path):
    source, tokens = random_model("qwen3"), random_tokens(1, 8)
    source.config.save_pretrained(tmp_path)
    weights = preset("W4A16")["weights"].model_copy(update={"group_size": 32})
    _, tensors = compress(source, tmp_path, ignore=["lm_head"], weights=weights)
    pytest.importorskip("safetensors.torch").save_file(tensors, tmp_path / "model.safetensors")
    model = run_blocks(DOCS / "linear.md", "py", folder=tmp_path)["model"]
    with torch.no_grad():
        torch.testing.assert_close(model(tokens).logits, source(tokens).logits, rtol=1e-4, atol=1e-4)


@each_page([page for page in PAGES if blocks(page, "sh")])
def test_commands_exist(page):
    for command in re.split(r"\n|&&", "".join(blocks(page, "sh"))):
        match shlex.split(command, comments=True):
            case ["decodeops", *arguments]:
                cli._parser().parse_args(arguments)
            case ["python", "-m", module, *_] if module.startswith("benchmark"):
                assert importlib.util.find_spec(module)
            case ["pip", "install", what] if extra := re.search(r"\[(\w+)\]", what):
                assert f"\n{extra[1]} = [" in text_of(ROOT / "pyproject.toml")


def documented_signatures():
    """By op: the parameters as Python parses them, and what stands for any that are left out."""
    signatures = {}
    for page in DOCS.glob("ops/*.md"):
        for op, text in re.findall(r"^(\w+)\((.*?)\)", "".join(blocks(page, "")), re.DOTALL | re.MULTILINE):
            if op in OPS:
                assert op not in signatures
                listed = ELISION.sub("", text).removesuffix(", *")
                parameters = ast.parse(f"def op({listed}): pass").body[0].args
                signatures[op] = parameters, "".join(ELISION.findall(text)), page
    return signatures


def described(argument):
    return argument.name, argument.kwarg_only, *([argument.default_value] * argument.has_default_value())


@pytest.mark.parametrize("op", OPS)
def test_the_reference_gives_each_ops_signature(op):
    parameters, elision, page = documented_signatures()[op]
    defaults = [None] * (len(parameters.args) - len(parameters.defaults)) + parameters.defaults
    documented = [
        (parameter.arg, parameter in parameters.kwonlyargs, *([ast.literal_eval(default)] if default else []))
        for parameter, default in zip(
            parameters.args + parameters.kwonlyargs, defaults + parameters.kw_defaults, strict=True
        )
    ]
    actual = list(map(described, schema(op).arguments))
    if op.endswith("_out"):  # It goes on as the functional op does
        functional = list(map(described, schema(op.removesuffix("_out")).arguments))
        assert documented == actual[: len(documented)]
        assert len(documented) >= len(actual) - len(functional)
        assert actual[-len(functional) :] == functional
        return

    left_out = {name for name, *_ in actual} - {name for name, *_ in documented}
    assert documented == [argument for argument in actual if argument[0] not in left_out]
    if elision == "<options>":
        assert left_out <= set(re.findall(r"`(\w+)`", text_of(page)))
    else:
        assert left_out == (FUSIONS if elision == "<fusions>" else set())


def test_the_index_lists_exactly_the_registered_ops():
    links = re.findall(r"^\| \[(.*?)\]\(ops/", text_of(DOCS / "ops.md"), re.MULTILINE)
    assert sorted(re.findall(r"`(\w+)`", " ".join(links))) == [op for op in OPS if not op.endswith("_out")]


@each_page()
def test_calls_in_the_text_fit_the_schemas(page):
    """Most are in the migration tables. The first cell of a row there is another library's call."""
    text = re.sub(r"^\|[^|]*", "", text_of(page), flags=re.MULTILINE)
    for source, op in re.findall(r"`((\w+)\([^`]*\))(?:\[\d\])*`", text):
        if op in OPS:
            call, arguments = ast.parse(source, mode="eval").body, schema(op).arguments
            assert len(call.args) <= sum(not argument.kwarg_only for argument in arguments), source
            free = {argument.name for argument in arguments[len(call.args) :]}
            assert {keyword.arg for keyword in call.keywords if keyword.arg} <= free, source


@each_page()
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", text_of(page)):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)$", text_of(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


@each_page()
def test_named_files_exist(page):
    text = text_of(page)
    for path in re.findall(r"(?<=[` ])(?:csrc|tests|benchmark|python)/[\w/.*]*[\w/]", text):
        assert any(ROOT.glob(path)), path
    for path in re.findall(r"`([\w/]+\.(?:cuh?|h|cpp))`", text):
        assert (ROOT / path).exists() or any((ROOT / "csrc").rglob(path)), path


def test_the_figures_are_those_of_the_results():
    stale = [path.name for path, text in report.generated_files().items() if text_of(path) != text]
    assert not stale, "run `python -m benchmark.report`"
