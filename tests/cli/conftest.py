import json
import signal

import pytest

from trl_shared.cli.main import main


@pytest.fixture
def cli(capsys):
    """Runs the command in this process, and returns its output; with --json, parsed strictly."""

    def run(*arguments):
        capsys.readouterr()
        main(list(map(str, arguments)))
        output = capsys.readouterr().out
        return json.loads(output, parse_constant=pytest.fail) if "--json" in arguments else output

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)
