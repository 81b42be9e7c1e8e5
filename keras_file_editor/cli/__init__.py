"""The `keras-file-editor` command, a thin layer over `KerasFileEditor`."""

import faulthandler
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import click

from ..base.advice import for_shell
from ..base.errors import KerasFileError
from ..base.url import with_urls_shown
from ..views import json_results
from . import (
    edit_commands,
    gate_commands,
    graph_commands,
    output_commands,
    read_commands,
    repair_commands,
)
from .options import complain, fail, print_json

_CLOSED_PIPE = 141  # As a shell reports a program that SIGPIPE ended.
_STDERR = 2


class _Commands(click.Group):
    """Click would exit with 1 on a closed pipe, and 1 means a mismatch here."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except BrokenPipeError:
            ctx.exit(_CLOSED_PIPE)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            ctx.exit(_CLOSED_PIPE)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="keras-file-editor")
def command() -> None:
    """Inspect, compare, edit and repair saved Keras models.

    Exit codes: 0 fine, 1 a mismatch, a difference or a refused repair, 2 could not run.
    """


for _subcommand in (
    read_commands.summary,
    read_commands.compare,
    gate_commands.check,
    read_commands.diff,
    read_commands.verify,
    output_commands.plot,
    output_commands.report,
    output_commands.export,
    graph_commands.ls,
    graph_commands.graph,
    graph_commands.snap,
    repair_commands.repair,
    repair_commands.apply,
    edit_commands.edit,
    edit_commands.merge,
    edit_commands.convert,
    edit_commands.source,
):
    command.add_command(_subcommand)


def _show_warning(message: Any, *details: Any, **more: Any) -> None:
    complain("warning", for_shell(str(message)))


def run(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit code."""
    failure: Exception
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            code = command.main(arguments, "keras-file-editor", standalone_mode=False)
        sys.stdout.flush()
        return code or 0
    except BrokenPipeError:
        return _CLOSED_PIPE
    except click.Abort:
        return 130
    except click.ClickException as error:
        usage = io.StringIO()
        error.show(usage)
        click.echo(with_urls_shown(usage.getvalue()), err=True, nl=False)
        failure, code = Exception(with_urls_shown(error.format_message())), 2
    except (KerasFileError, OSError) as error:
        failure, code = error, fail(error)
    if "--json" in (sys.argv if arguments is None else arguments):
        print_json(json_results.of_error(failure))
    return code


def _hide_native_logs() -> None:
    """TensorFlow's C++ code logs to stderr while it is imported, whatever level it is given.

    So the process's own stderr is discarded, and Python writes to a copy of it.
    `TF_CPP_MIN_LOG_LEVEL=0` brings the logs back.
    """
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "0" or sys.stderr is None:
        return
    sys.stderr = os.fdopen(
        os.dup(_STDERR), "w", buffering=1, encoding=sys.stderr.encoding, errors="backslashreplace"
    )
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), _STDERR)
    faulthandler.enable(sys.stderr)  # A crash in native code must still be seen.


def main() -> NoReturn:
    _hide_native_logs()
    # Leaving by an exception lets a save in progress remove its temporary files.
    for name in "SIGTERM", "SIGHUP":
        number = getattr(signal, name, None)  # Windows has no SIGHUP.
        if number and signal.getsignal(number) is not signal.SIG_IGN:  # `nohup` ignores it.
            signal.signal(number, lambda number, frame: sys.exit(128 + number))
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = run()
    except BrokenPipeError:  # It was stderr that was closed.
        code = _CLOSED_PIPE
    if code == _CLOSED_PIPE:
        os._exit(code)  # A normal exit would try to flush the pipe again.
    sys.exit(code)
