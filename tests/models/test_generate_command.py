"""`decodeops generate`, and the streaming of text."""

import io
import re
import sys

import pytest

from decodeops import cli, models
from support import backends
from support.models import real_checkpoint

TEXTS = [
    "naïve café",
    "Привет, мир",
    "你好世界。龘",
    "नमस्ते दुनिया",
    "مرحبا بالعالم",
    "a 👩‍👩‍👧 b 🦜",
    "안녕 こんにちは",
    "שלום สวัสดี 𓀀",
    "x \ufffd y",
]


@pytest.fixture(scope="module")
def checkpoint():
    return real_checkpoint()


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return checkpoint.tokenizer()


@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
def test_text_streams_in_whole_characters(tokenizer, text):
    tokens = tokenizer.encode(text)
    pieces = list(models.stream_text(tokenizer, tokens))
    assert "".join(pieces) == text
    assert len(pieces) > 1
    for cut in range(len(tokens)):
        assert text.startswith("".join(models.stream_text(tokenizer, tokens[:cut])))


def test_a_sentencepiece_vocabulary_keeps_its_spaces():
    transformers = pytest.importorskip("transformers")
    words = ["<unk>", "<s>", "</s>", "▁one", "▁two", "▁", "<0xE4>", "<0xBD>", "<0xA0>"]
    tokenizer = transformers.LlamaTokenizer(vocab={word: i for i, word in enumerate(words)}, merges=[])
    assert list(models.stream_text(tokenizer, [3, 2, 4, 5, 6, 7, 8, 6, 7, 8, 3])) == [
        *("one", " two", " ", "你", "你", " one")
    ]


@backends.on("reference", "cuda")
def test_the_command_answers_and_stops_at_the_end_token(backend, checkpoint, capsys):
    arguments = [
        "--model",
        checkpoint.name,
        "--device",
        backend.device,
        "--max-new-tokens",
        "20",
        "--speculate",
    ]
    assert cli.main(["generate", "What is the capital of France?", *arguments]) == 0
    out, err = capsys.readouterr()
    assert out == "The capital of France is Paris.\n"
    assert "Loading" in err
    assert "cut off" not in err
    assert re.search(r"8 tokens, [\d.]+ tokens/s; \d+ of \d+ drafted tokens accepted", err)


@backends.on("reference", "cuda")
def test_the_printed_seed_repeats_a_sampled_answer(backend, checkpoint, capsys):
    def answer(*options):
        common = ["--model", checkpoint.name, "--device", backend.device, "--max-new-tokens", "3"]
        assert cli.main(["generate", "Hi", *common, "--temperature", "50", "--top-k", "9000", *options]) == 0
        return capsys.readouterr()

    first = answer()
    assert answer("--seed", re.search(r"; seed (\d+)", first.err)[1]).out == first.out


def test_an_answer_that_is_cut_off_says_so(checkpoint, capsys):
    options = ["--model", checkpoint.name, "--device", "cpu", "--max-new-tokens", "2"]
    assert cli.main(["generate", "What is the capital of France?", *options]) == 0
    assert capsys.readouterr().err.endswith("; cut off by --max-new-tokens\n")


@pytest.mark.parametrize(("encoding", "answer"), [("utf-8", "你好\n"), ("latin-1", "\\u4f60\\u597d\n")])
def test_an_answer_in_another_script_reaches_any_terminal(checkpoint, encoding, answer, monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), encoding))
    options = ["--model", checkpoint.name, "--device", "cpu", "--max-new-tokens", "4"]
    assert cli.main(["generate", "用中文说\N{FULLWIDTH COLON}你好\N{FULLWIDTH COMMA}世界", *options]) == 0
    assert terminal.buffer.getvalue().decode(encoding) == answer


@pytest.mark.parametrize("prompt", [[], ["-"]])
def test_a_system_prompt_and_a_prompt_on_stdin_reach_the_model(checkpoint, tokenizer, prompt, monkeypatch):
    def note_prompt(model, prompts, *args, **options):
        seen.append(tokenizer.decode(prompts[0]))
        raise KeyboardInterrupt

    seen = []
    monkeypatch.setattr(models, "load", lambda checkpoint, **options: checkpoint)
    monkeypatch.setattr(models, "Generation", note_prompt)
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO("\ufeff{{ ça }}\r\nva?\n".encode()), "ascii")
    )
    assert cli.main(["generate", *prompt, "--system", "Be {brief}.", "--model", checkpoint.name]) == 130
    assert "system\nBe {brief}.<|im_end|>\n<|im_start|>user\n{{ ça }}\nva?<|im_end|>" in seen[0]


def assert_fails(capsys, message, *arguments):
    assert cli.main(["generate", *arguments]) == 1
    out, err = capsys.readouterr()
    assert not out
    assert re.fullmatch(f"decodeops generate: .*{message}.*\n", err)


def test_a_prompt_that_is_too_long_is_refused_before_loading(checkpoint, capsys):
    assert_fails(
        capsys, "does not fit the model's context of 8192", "word " * 9000, "--model", checkpoint.name
    )


@pytest.mark.parametrize("option", ["temperature=nan", "top-k=-1", "top-p=90", "min-p=-0.1", "seed=-1"])
def test_a_bad_sampling_option_is_refused_before_loading(option, capsys):
    name = option.partition("=")[0].replace("-", "_")
    assert_fails(capsys, f"{name} must be", "Hello", "--model", "none", f"--{option}")


@pytest.mark.parametrize(("piped", "message"), [(b" \n", "stdin is empty"), (b"caf\xe9", "not valid UTF-8")])
def test_a_bad_prompt_on_stdin_gets_one_line(piped, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped)))
    assert_fails(capsys, message, "--model", "none")


@pytest.mark.parametrize("template", [None, "{{ messages[-1].content }}"])
def test_a_system_prompt_is_never_dropped(tokenizer, template, monkeypatch):
    monkeypatch.setattr(tokenizer, "chat_template", template)
    with pytest.raises(ValueError, match="system prompt"):
        models.encode_prompt(tokenizer, "Hello", system="Be brief.")


def test_a_prompt_in_another_encoding_gets_one_line(checkpoint, capsys):
    assert_fails(capsys, "not valid UTF-8, at character 3", "caf\udce9", "--model", checkpoint.name)


@pytest.mark.parametrize("template", ["{% if %}", "{{ raise_exception('needs a system turn') }}"])
def test_a_chat_template_that_fails_is_named(tokenizer, template, monkeypatch):
    monkeypatch.setattr(tokenizer, "chat_template", template)
    with pytest.raises(ValueError, match="chat template failed"):
        models.encode_prompt(tokenizer, "Hello")


def test_a_model_without_a_chat_template_says_so(checkpoint, tokenizer, monkeypatch, capsys):
    monkeypatch.setattr(tokenizer, "chat_template", None)
    monkeypatch.setattr(models.Checkpoint, "tokenizer", lambda self: tokenizer)
    options = ["--model", checkpoint.name, "--device", "cpu", "--max-new-tokens", "1"]
    assert cli.main(["generate", "The capital of France is", *options]) == 0
    out, err = capsys.readouterr()
    assert out == " Paris\n"
    assert "has no chat template" in err


def test_a_bad_model_gets_one_line(tmp_path, capsys):
    assert_fails(capsys, "has no config.json", "Hello", "--model", str(tmp_path))


def test_a_missing_library_names_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert_fails(capsys, r"decodeops\[generate\]", "Hello")
