"""The user's tokenizer, adapted once."""

import array
from collections.abc import Callable, Mapping
from typing import NamedTuple

from batchline._context.user_code import is_a
from batchline._sources.identity import digest
from batchline._types import Sample


class TextEncoder(NamedTuple):
    encode: Callable[[list[str]], list[Sample]]
    identity: str | None  # `None` if it cannot be told from another tokenizer
    vocabulary: int | None


def compiled(tokenizer: Sample) -> Sample:
    """From `tokenizers` 1.0 on, a `Tokenizer` holds only settings, and is compiled into what encodes."""
    is_settings = is_a(tokenizer, "tokenizers", "Tokenizer") and hasattr(tokenizer, "compile")
    return tokenizer.compile() if is_settings else tokenizer


def as_encoder(tokenizer: Sample) -> TextEncoder:
    """From a tokenizer of `transformers` or `tokenizers`, a function of one text, or an object with `encode`."""
    wrapped = type(tokenizer).__module__.startswith("transformers.") and getattr(tokenizer, "is_fast", False)
    fast = compiled(tokenizer.backend_tokenizer if wrapped else tokenizer)
    if is_a(fast, "tokenizers", "CompiledTokenizer"):
        options = {
            "padding": None,
            "truncation": None,
            "encode_special_tokens": wrapped and tokenizer.split_special_tokens,
        }
        return TextEncoder(
            lambda texts: [array.array("I", encoding.ids) for encoding in fast.encode_batch(texts, **options)],
            digest((fast, options)),
            fast.get_vocab_size(),
        )
    if is_a(fast, "tokenizers", "Tokenizer"):
        splits = tokenizer.split_special_tokens if wrapped else fast.encode_special_tokens
        if fast.truncation or fast.padding or fast.encode_special_tokens != splits:
            # Many a tokenizer.json truncates and pads, and transformers leaves the settings of its last call behind.
            fast = type(fast).from_str(fast.to_str())
            fast.no_truncation()
            fast.no_padding()
            fast.encode_special_tokens = splits
        return TextEncoder(
            # NumPy is several times slower than this to take a list.
            lambda texts: [array.array("I", encoding.ids) for encoding in fast.encode_batch_fast(texts)],
            digest((fast.to_str(), splits)),
            fast.get_vocab_size(),
        )
    function = tokenizer if callable(tokenizer) else getattr(tokenizer, "encode", None)
    if function is None or isinstance(tokenizer, str):
        raise TypeError(
            "tokenizer must be a tokenizer, such as AutoTokenizer.from_pretrained(name) gives, or a function from a "
            f"text to its tokens, not {tokenizer!r:.80}"
        )
    return TextEncoder(lambda texts: [_ids(function(text)) for text in texts], digest(tokenizer), None)


def _ids(result: Sample) -> Sample:
    return result["input_ids"] if isinstance(result, Mapping) else getattr(result, "ids", result)
