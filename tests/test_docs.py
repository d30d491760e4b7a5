"""The demo, the docstrings' examples and the Python blocks of the docs all run."""

import ast
import doctest
import os
import re

import pytest

import trl_shared
from tests.conftest import ROOT
from tests.processes import can_unshare, output_of
from tests.shm.test_reserve import CONTAINER

PACKAGES = trl_shared, trl_shared.hogwild, trl_shared.rpc
PACKAGES += trl_shared.numpy, trl_shared.gym, trl_shared.sb3
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCKS = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.S) for page in PAGES}
(README_SCRIPT,) = BLOCKS.pop("README.md")
INTERNALS = "architecture.md", "benchmarks.md", "format.md", "guarantees.md"

RUN_AS_SCRIPT = (
    "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
)


@pytest.mark.slow
def test_demo_in_a_default_containers_shared_memory(processes):
    wrapper = CONTAINER if can_unshare("--mount") else ()
    demo = processes.program(
        RUN_AS_SCRIPT, ROOT / "examples/demo.py", "--seconds=2", wrapper=wrapper, warm=True
    )
    output = output_of(demo)
    assert "actors 4" in output
    assert "Verified: 0 wrong rows; 0 lost or doubled" in output


@pytest.mark.parametrize("page", [page for page, blocks in BLOCKS.items() if blocks])
def test_each_block_of_a_page_runs_by_itself(page, processes, shared_dir):
    run_each = "import sys\nfor block in sys.argv[1:]: exec(block, {})"
    output_of(processes.program(run_each, *BLOCKS[page], warm=True))
    assert not os.listdir(shared_dir)


def test_readmes_actors_feed_its_learner(processes, tmp_path, shared_dir):
    """A fifteenth of its updates, to be quick."""
    script = tmp_path / "readme.py"
    script.write_text(README_SCRIPT.replace("range(3000)", "range(200)"))
    output = output_of(processes.program(RUN_AS_SCRIPT, script, warm=True))
    assert 8 <= int(output.split()[-2]) <= 500  # as CartPole's episodes do
    assert not os.listdir(shared_dir)


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/recipes/*.md")), ids=lambda page: page.name)
def test_recipe_includes_one_script_that_is_tested(page):
    (script,) = re.findall(r'^--8<-- "(.*)"', page.read_text(), re.M)
    assert (ROOT / script).exists()
    assert (ROOT / script).stem in (ROOT / "tests/test_examples.py").read_text()


def test_no_block_escapes_these_tests():
    fences = {fence for page in PAGES for fence in re.findall(r"```(.+)", page.read_text())}
    assert fences <= {"python", " { .python }", "sh", "console", "text", "diff"}


def test_users_pages_have_no_word_from_the_internals():
    words = r"\b(?:(?:ticket|journal|arena|floor|lane|ring|cursor|extent|receipt)s?|G\d)\b"
    for page in PAGES:
        if page.name not in INTERNALS:
            assert not re.findall(words, page.read_text()), page.name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_links_to_headings_lead_to_headings():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / (target or page)).read_text(), re.M)
            anchors = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in anchors, f"{page.name} links to {target}#{anchor}"


def test_troubleshooting_quotes_real_messages():
    trees = (ast.parse(path.read_text()) for path in ROOT.glob("trl_shared/**/*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    texts = "\n".join(str(node.value) for node in nodes)
    tables = (ROOT / "docs/troubleshooting.md").read_text().partition("## Other symptoms")[0]
    quotes = re.findall(r"`(.*?)`", "".join(re.findall(r"^\|(.*?)\|", tables, re.M)))
    assert len(quotes) > 15
    assert [quote for quote in quotes if quote not in texts] == []


def run_example(function):
    example = doctest.DocTestParser().get_doctest(function.__doc__, {}, function.__name__, "", 0)
    return doctest.DocTestRunner().run(example)


@pytest.mark.parametrize(
    "public",
    [getattr(home, name) for home in PACKAGES for name in home.__all__],
)
def test_docstring_example(public):
    failed, attempted = run_example(public)
    assert attempted > failed == 0
