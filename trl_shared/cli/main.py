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

    target = "a name, an id from ls, or with a / in it the path of a buffer on a disk"
    live = "a name, an id from ls, a buffer's path, or a server's [name@]host:port"
    ls = command("ls", "status", "list this user's shared buffers, datasets and the like")
    info = command("info", "status", "show one's settings, keys and processes")
    peek = command("peek", "peek", "summarise a buffer's values, episodes, priorities and age")
    for each in (info, peek):
        each.add_argument("target", help=f"{live}; or a checkpoint's folder")
    for each in (ls, info, peek):
        each.add_argument("--json", action="store_true")
    peek.add_argument("--image", metavar="FILE", help="draw an episode's frames, as in frames.png")

    top = command("top", "top", "watch fill, rates, writers and who waits for whom, until Ctrl-C")
    top.add_argument("targets", nargs="*", metavar="target", help=f"{live}; by default, all here")
    top.add_argument("--interval", type=float, default=1.0, help="seconds between two updates")
    top.add_argument("-n", "--count", type=int, help="end after so many")

    save = command("save", "checkpoints", "save a buffer while it is in use")
    save.add_argument("target", help=target)
    save.add_argument("path", help="the checkpoint's folder")
    load = command("load", "checkpoints", "make a new buffer from a checkpoint")
    load.add_argument("path", help="the checkpoint's folder")
    load.add_argument("target", help="a name for the buffer, or with a / in it a path")
    load.add_argument("--max-size", type=int, help="by default, the saved buffer's")

    rm = command("rm", "remove", "remove buffers that no process is using")
    rm.add_argument("targets", nargs="+", metavar="target", help=target)
    rm.add_argument("-f", "--force", action="store_true", help="even if they are in use")
    command("clean", "remove", "free the unnamed buffers whose users were all killed")

    serve = command("serve", "serve", "serve buffers until Ctrl-C or SIGTERM")
    serve.epilog = "The token is TRL_SHARED_TOKEN, or else that in ~/.config/trl_shared/token."
    serve.add_argument("targets", nargs="+", metavar="target", help=target)
    serve.add_argument("address", help="host:port, or just a port for loopback")
    serve.add_argument("--max-size", type=int, help="create a buffer that is not there")
    serve.add_argument("--encrypt", action="store_true", help="hide the token and the rows")
    serve.add_argument("--workers", type=int, default=1, help="how many processes answer")
    serve.add_argument(
        "--metrics", metavar="ADDRESS", help="serve Prometheus there too; a port for loopback"
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    options = vars(_parser().parse_args(arguments))
    home, name = options.pop("_command")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        # Each command loads only what it needs, so that the quick ones are quick.
        getattr(import_module(f"trl_shared.cli.{home}"), name)(**options)
    except (KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
        sys.exit(f"trl-shared {name}: {error}")
    except ModuleNotFoundError as error:
        sys.exit(f"trl-shared {name}: {error}; install trl-shared with its dependencies for this")
    except ImportError as error:
        sys.exit(f"trl-shared {name}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
