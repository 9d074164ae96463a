from types import SimpleNamespace

import pytest

from ffncc.cli import main


@pytest.fixture
def ffncc(capsys):
    """Runs the command, and gives its exit status and what it printed."""

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        return SimpleNamespace(status=status, out=printed.out, err=printed.err)

    return run
