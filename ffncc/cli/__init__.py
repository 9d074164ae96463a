"""The `ffncc` command. Each verb is the function `command` of the module of its name."""

import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from ffncc.cli.arguments import BAD_INPUT, CHECK_FAILED
from ffncc.support.errors import AccuracyError, Error, needing_memory
from ffncc.support.inputs import one_command
from ffncc.support.text import printable
from ffncc.support.version import __version__

VERBS = ("accelerate", "list", "compile", "run", "verify", "explain", "export", "bench", "cache")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"ffncc {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Compile a transformer's feed-forward block into a fast kernel of checked accuracy."""


def application() -> typer.Typer:
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for verb in VERBS:
        app.command(verb)(import_module(f"{__name__}.{verb}").command)
    return app


def _complain(kind: str, message: object) -> None:
    print(f"{kind}:", "\n".join(map(printable, str(message).splitlines())), file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and give its exit status."""
    with warnings.catch_warnings(), one_command():
        warnings.showwarning = lambda message, *_: _complain("warning", message)
        try:
            with needing_memory("running the command"):
                application()(arguments, prog_name="ffncc")
        except SystemExit as stop:
            return int(stop.code or 0)
        except Error as error:
            _complain("error", error)
            return CHECK_FAILED if isinstance(error, AccuracyError) else BAD_INPUT
        except OSError as error:
            _complain("error", error)
            return BAD_INPUT
        except Exception as error:
            _complain("internal error", f"{error!r}; the same call from Python shows where")
            return BAD_INPUT
    return 0
