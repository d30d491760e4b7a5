"""Blocks fenced as `py` cannot run, but they compile and use only real names and keywords."""

import ast
import functools
import inspect
import re

import pytest

import trl_shared
from tests.test_api import Server
from tests.test_docs import PAGES
from trl_shared import SharedReplayBuffer, SharedStorage

FRAGMENTS = {
    f"{page.name}-{number}": block
    for page in PAGES
    for number, block in enumerate(re.findall(r"```py\n(.*?)```", page.read_text(), re.S), 1)
}
VARIABLES = {"trl_shared": trl_shared, "rb": SharedReplayBuffer, "server": Server}
PASSES_KEYWORDS_TO = {trl_shared.rpc.connect: SharedReplayBuffer, SharedReplayBuffer: SharedStorage}


def look_up(node):
    """What a dotted name means, or None if it is not from this package."""
    if isinstance(node, ast.Name):
        is_ours = node.id.startswith("Shared")
        return getattr(trl_shared, node.id) if is_ours else VARIABLES.get(node.id)
    if isinstance(node, ast.Attribute) and (owner := look_up(node.value)):
        return getattr(owner, node.attr)
    return None


@functools.cache
def keywords_of(called):
    is_class, found = inspect.isclass(called), set()
    for function in [base.__init__ for base in called.__mro__] if is_class else [called]:
        parameters = inspect.signature(function).parameters
        found |= set(parameters)
        if all(each.kind != each.VAR_KEYWORD for each in parameters.values()):
            break
    return (
        found | keywords_of(PASSES_KEYWORDS_TO[called]) if called in PASSES_KEYWORDS_TO else found
    )


def check(fragment):
    source = fragment.replace(" *,", "")  # the reference writes signatures as calls
    compile(source, "fragment", "exec")
    for node in ast.walk(ast.parse(source)):
        look_up(node)
        if isinstance(node, ast.Call) and (called := look_up(node.func)):
            unknown = {keyword.arg for keyword in node.keywords} - {None, *keywords_of(called)}
            assert not unknown, f"{ast.unparse(node.func)} takes no {unknown}"


@pytest.mark.parametrize("name", FRAGMENTS)
def test_fragment(name):
    check(FRAGMENTS[name])


@pytest.mark.parametrize(
    ("fragment", "error"),
    [
        ("rb.sample(", SyntaxError),
        ("rb.draw()", AttributeError),
        ("SharedStore(8)", AttributeError),
        ("trl_shared.rpc.listen(rb)", AttributeError),
        ("trl_shared.rpc.connect(workers=[])", AssertionError),
        ("SharedSliceSampler(length=2)", AssertionError),
    ],
)
def test_mistake_is_noticed(fragment, error):
    with pytest.raises(error):
        check(fragment)
