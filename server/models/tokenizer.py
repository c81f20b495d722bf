"""Reads a transformers tokenizer into a `Vocabulary`."""

import re
from collections.abc import Iterable
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from mlx_fill.fill.vocabulary import Vocabulary

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_BATCH_CHARS = 2_000


def read_vocabulary(tokenizer: Any, markup: str, eos: Iterable[int], width: int = 0) -> Vocabulary:
    """`markup` holds the template's markers. `width` is the number of logits, often past the last token."""
    ids: dict[str, int] = tokenizer.get_vocab()
    added = tokenizer.added_tokens_decoder
    pieces = [b""] * max(width, max(ids.values()) + 1)
    byte_level = "Ġ" in ids and "Ċ" in ids
    as_latin1 = {ord(shown): byte for byte, shown in bytes_to_unicode().items()}
    for word, token in ids.items():
        if token in added:
            pieces[token] = word.encode()
        elif byte_level:
            pieces[token] = word.translate(as_latin1).encode("latin-1", errors="replace")
        elif match := _BYTE_TOKEN.fullmatch(word):
            pieces[token] = bytes.fromhex(match[1])
        else:
            pieces[token] = word.replace("▁", " ").encode()

    # Role and call markers are often added tokens without the special flag. Other added tokens,
    # such as runs of spaces or HTML tags, are ordinary text.
    control = {
        word.content: token
        for token, word in added.items()
        if word.special or (len(word.content.strip()) > 2 and word.content in markup)
    }
    adds_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is not None:
        backend.no_truncation()
        backend.no_padding()

    def encode(text: str) -> Any:
        if backend is None:
            return tokenizer.encode(text, add_special_tokens=False)
        if len(text) < _BATCH_CHARS:
            return backend.encode(text, add_special_tokens=False).ids
        # Only the batch calls release the GIL, which the engine's thread needs.
        return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    stops = {*eos, tokenizer.eos_token_id} - {None}
    return Vocabulary(pieces, encode, control, stops, tokenizer.bos_token_id if adds_bos else None)
