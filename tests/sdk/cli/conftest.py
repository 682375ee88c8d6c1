from types import SimpleNamespace

import pytest

from sdk.cli import main


@pytest.fixture
def command(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run
