"""`batchline tokenize`."""

import dataclasses
import functools
import os
import shutil

import click

from batchline._cli.output import Report, check_destination, counted, local_argument, reports
from batchline._cli.source import SourceSpec
from batchline._cli.source_options import takes_source
from batchline._cli.user_code import find_object, is_object_name
from batchline._errors import Error, require
from batchline._types import Sample


@click.command(short_help="Turn text into Megatron token files.")
@click.option("-o", "--out", required=True, metavar="PREFIX", help="Write PREFIX.bin and PREFIX.idx.")
@click.option(
    "--tokenizer",
    "name",
    required=True,
    metavar="NAME",
    help="A tokenizer.json, its folder, a model on the Hugging Face Hub, or module:object.",
)
@click.option("--column", default="text", help="The column or field that holds the text.")
@click.option("--eos", metavar="TOKEN", help="Append this token to each document. Give its text or its number.")
@click.option(
    "--dtype",
    type=click.Choice(["uint16", "int32", "int64"]),
    help="The tokens' type. By default, uint16 if the vocabulary is known to fit, or else int32.",
)
@click.option("--force", is_flag=True, help="Replace existing files.")
@functools.partial(takes_source, without="fields")  # --column says what to read
@reports
def tokenize(
    report: Report,
    source: SourceSpec,
    out: str,
    name: str,
    column: str,
    eos: str | None,
    dtype: str | None,
    force: bool,
) -> None:
    """Tokenize the text in SOURCE on all cores, and write Megatron's token files. Each row becomes a document.

    SOURCE is a table, such as 'web/*.jsonl.zst', or shards, or module:object for a dataset of yours.

    An interrupted run continues where it stopped, from the folder PREFIX.unfinished.
    """
    from batchline.text import Documents
    from batchline.text._tokenizer import compiled

    prefix = local_argument(out).removesuffix(".bin")
    if not os.path.basename(prefix):
        raise click.UsageError(f"--out must be the files' name without an extension, such as {prefix}train")
    paths, unfinished = [f"{prefix}.bin", f"{prefix}.idx"], f"{prefix}.unfinished"
    for path in paths:
        check_destination("--out", path, (), source.names)
        if os.path.exists(path) and not force:
            raise Error(f"{path} exists; --force replaces it")
    if os.path.exists(unfinished) and set(os.listdir(unfinished)) - {"text"}:
        raise Error(f"{unfinished} is needed for the work in progress, but holds other files; choose another --out")
    tokenizer = compiled(_load(name))
    ending = None if eos is None else _token_number(tokenizer, eos)
    if source.kind == "table":
        source = dataclasses.replace(source, fields=(column,))
    documents = Documents(
        source.chunked_if_large().open().dataset,
        tokenizer=tokenizer,
        column=column,
        eos=ending,
        dtype=dtype,
        cache_dir=unfinished,
    )
    documents.save(prefix)
    tokens = int(documents.lengths.sum())
    shutil.rmtree(unfinished, ignore_errors=True)
    report.line(f"wrote {' and '.join(paths)}: {counted(tokens, 'token')} in {counted(len(documents), 'document')}")
    if ending is None:
        report.line("no token was appended to mark each document's end; --eos does that")
    report.result(out=paths, documents=len(documents), tokens=tokens, eos=ending)


def _load(name: str) -> Sample:
    if is_object_name(name):
        return find_object(name)
    kind, path = require("tokenizers", "text").Tokenizer, os.path.expanduser(name)
    path = os.path.join(path, "tokenizer.json") if os.path.isdir(path) else path
    try:
        return kind.from_file(path) if os.path.exists(path) or path.endswith(".json") else kind.from_pretrained(name)
    except Exception as error:
        raise Error(f"cannot load the tokenizer {path}: {error}") from None


def _token_number(tokenizer: Sample, token: str) -> int:
    if token.isdecimal():
        return int(token)
    if not hasattr(tokenizer, "get_vocab"):
        raise click.UsageError(f"--eos must be a number for this kind of tokenizer, not {token}")
    if (number := tokenizer.get_vocab().get(token)) is None:
        raise click.UsageError(f"--eos must be a number or one of the tokenizer's tokens, and {token} is neither")
    return number
