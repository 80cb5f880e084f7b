"""The group of commands, and how errors and warnings reach the user."""

import contextlib
import logging
import os
import warnings
from collections.abc import Iterator, Sequence

import click

from batchline import __version__
from batchline._cli.bench import bench
from batchline._cli.index import index
from batchline._cli.output import explain, reworded, tell
from batchline._cli.pack import pack
from batchline._cli.show import show
from batchline._cli.tokenize import tokenize
from batchline._cli.umap import umap
from batchline._cli.verify import verify


@click.group(
    commands=[bench, verify, show, index, pack, tokenize, umap],
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 100},
)
@click.version_option(__version__, prog_name="batchline", message="%(prog)s %(version)s")
@click.pass_context
def batchline(context: click.Context) -> None:
    """Inspect, check, convert and time training data.

    'batchline COMMAND --help' explains a command. Set BATCHLINE_TRACEBACK=1 to get an error's traceback.
    """
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    try:
        with _short_warnings():
            return batchline.main(arguments, "batchline", standalone_mode=False) or 0
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "batchline"
        tell(f"error: {' '.join(error.format_message().split())} (see {command} --help)")
        return 2
    except click.Abort:
        tell("interrupted")
        return 130
    except Exception as error:
        if os.environ.get("BATCHLINE_TRACEBACK", "0") not in ("", "0"):
            raise
        tell(f"error: {explain(error)}")
        return 1


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(f"warning: {record.getMessage()}")


@contextlib.contextmanager
def _short_warnings() -> Iterator[None]:
    logger, handler = logging.getLogger("batchline"), _Handler(logging.WARNING)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            for category in (UserWarning, RuntimeWarning):
                warnings.filterwarnings("default", category=category, module="batchline")
            warnings.showwarning = lambda message, *place, **more: tell(f"warning: {reworded(str(message))}")
            yield
    finally:
        logger.removeHandler(handler)
