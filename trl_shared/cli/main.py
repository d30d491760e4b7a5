"""Reads the command line, and turns errors into one line each."""

import argparse
import signal
import sys
from collections.abc import Sequence
from importlib import import_module


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="trl-shared", description="Manages shared buffers.")
    commands = parser.add_subparsers(required=True, metavar="command")

    def command(name: str, home: str, about: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=about, description=about)
        subparser.set_defaults(_command=(home, name))
        return subparser

    serve = command("serve", "serving", "serve named buffers until Ctrl-C or SIGTERM")
    serve.epilog = "The token is TRL_SHARED_TOKEN, or else that in ~/.config/trl_shared/token."
    serve.add_argument("names", nargs="+", metavar="name", help="of a buffer, or of parameters")
    serve.add_argument("address", help="host:port, or just a port for loopback")
    serve.add_argument("--max-size", type=int, help="create a buffer that is not there")
    serve.add_argument("--encrypt", action="store_true", help="hide the token and the rows")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    options = vars(_parser().parse_args(arguments))
    home, name = options.pop("_command")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        # Each command loads only what it needs, so that the quick ones are quick.
        getattr(import_module(f"trl_shared.cli.{home}"), name)(**options)
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        sys.exit(f"trl-shared {name}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
