"""The public surface is what api.txt lists. Lines may be added there, or gain keywords that have
defaults; any other change breaks users' programs. `python -m tests.test_api` prints today's."""

import ast
import inspect
import re
import subprocess
import sys

import pytest

import trl_shared
from tests.conftest import ROOT
from tests.processes import DEADLINE
from trl_shared.cli.main import _parser
from trl_shared.net.server.server import Server

PACKAGES = trl_shared, trl_shared.hogwild, trl_shared.rpc
PACKAGES += trl_shared.numpy, trl_shared.gym, trl_shared.sb3


def is_ours(thing):
    return thing.__module__.startswith("trl_shared")


def arguments(function):
    signature = inspect.signature(function)
    kept = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in signature.parameters.items()
        if name != "self" and not re.fullmatch("_[a-z][a-z_]*", name)
    ]
    return str(inspect.Signature(kept))


def members(cls):
    """Those that this package defines; the rest are its bases' business."""
    for name in dir(cls):
        if name[0] != "_" and is_ours(next(base for base in cls.__mro__ if name in vars(base))):
            member = getattr(cls, name)
            yield f"{cls.__name__}.{name}" + (arguments(member) if callable(member) else "")


def surface():
    for package in PACKAGES:
        for name in package.__all__:
            if not inspect.isclass(public := getattr(package, name)):
                yield f"{package.__name__}.{name}{arguments(public)}"
                continue
            bases = [base for base in public.__mro__ if not is_ours(base)]
            home = next(base for base in public.__mro__ if "__init__" in vars(base))
            call = arguments(public.__init__) if is_ours(home) else "(...)"
            yield f"{package.__name__}.{name}{call}: {bases[0].__name__}"
            yield from members(public)
    yield from members(Server)
    for name, command in _parser()._subparsers._group_actions[0].choices.items():
        words = ("/".join(action.option_strings) or action.dest for action in command._actions[1:])
        yield " ".join(["trl-shared", name, *words])


def test_surface_is_the_pinned_one():
    assert list(surface()) == (ROOT / "tests/api.txt").read_text().splitlines()


@pytest.mark.parametrize("package", PACKAGES)
def test_nothing_else_looks_public(package):
    names = {name for name in vars(package) if name[0] != "_"}
    assert {name for name in names if not inspect.ismodule(vars(package)[name])} <= {
        *package.__all__
    }


@pytest.mark.parametrize("package", PACKAGES)
def test_completion_and_type_checkers_see_the_pinned_names(package):
    """Names that load on first use reach type checkers only through imports that never run."""
    lines = (ROOT / "tests/api.txt").read_text()
    pinned = sorted(re.findall(rf"^{re.escape(package.__name__)}\.(\w+)\(", lines, re.M))
    nodes = ast.walk(ast.parse(inspect.getsource(package)))
    imported = [node.asname or node.name for node in nodes if isinstance(node, ast.alias)]
    assert sorted(name for name in imported if name[0] != "_") == pinned
    assert dir(package) == pinned


def test_reference_has_every_name_and_keyword():
    """The site draws each name's keywords from its signature."""
    drawn = re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text(), re.M)
    public = [f"{package.__name__}.{name}" for package in PACKAGES for name in package.__all__]
    assert sorted(drawn) == sorted(public)

    words = set(re.findall(r"[\w-]+", (ROOT / "docs/inspecting.md").read_text()))
    for line in surface():
        if line.startswith("trl-shared"):
            assert {line.split()[1], *re.findall(r"--[\w-]+", line)} <= words, line


def test_importing_the_package_imports_no_torch():
    program = "import sys, trl_shared.cli.main, trl_shared.rpc; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=DEADLINE)


if __name__ == "__main__":
    print(*surface(), sep="\n")
