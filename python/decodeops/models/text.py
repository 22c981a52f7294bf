"""Between text and tokens, with a transformers tokenizer."""

from collections.abc import Iterable, Iterator
from typing import Any

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # What the first bytes of a character decode to


def encode_prompt(tokenizer: Any, prompt: str, system: str | None = None) -> list[int]:
    """The prompt as a user's turn of the chat template, or as it is for a model that has none."""
    for name, text in {"prompt": prompt, "system prompt": system or ""}.items():
        try:
            text.encode()
        except UnicodeEncodeError as error:  # Bytes of another encoding on a command line end up so
            raise ValueError(f"the {name} is not valid UTF-8, at character {error.start}") from None
    if not tokenizer.chat_template:
        if system is not None:
            raise ValueError("the model has no chat template, so it takes no system prompt")
        return tokenizer.encode(prompt, verbose=False)
    turns = [] if system is None else [{"role": "system", "content": system}]
    turns.append({"role": "user", "content": prompt})
    try:
        text = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    except Exception as error:  # A template is a program, and may raise anything
        raise ValueError(f"the model's chat template failed: {error}") from error
    if system is not None and system.strip() not in text:
        raise ValueError("the model's chat template leaves out the system prompt")
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def stream_text(tokenizer: Any, tokens: Iterable[int]) -> Iterator[str]:
    """The text of the tokens in pieces of whole characters, each as soon as it is complete."""

    def decode(ids: list[int]) -> str:
        return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def pending_text() -> str:
        # Some tokenizers drop the space that starts a text, so the last piece is decoded again before it.
        return decode(shown + pending)[len(decode(shown)) :]

    shown: list[int] = []
    pending: list[int] = []
    for token in tokens:
        pending.append(token)
        if (text := pending_text()) and not text.endswith(_INCOMPLETE):
            yield text
            shown, pending = pending, []
    if text := pending_text().rstrip(_INCOMPLETE):
        yield text
