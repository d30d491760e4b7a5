"""Makes a site of pages and docstrings that are written to be read in the repository too."""

import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent


def on_files(files, config):
    """The README is the first page."""
    readme = (ROOT / "README.md").read_text().replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=readme))


def on_page_markdown(markdown, **_):
    """The site has no copy of the examples' folder, so a link to a file there becomes its path."""
    return re.sub(r"\[[^]]*]\((?:\.\./)*(examples/[^)]*)\)", r"`\1`", markdown)


class Docstrings(griffe.Extension):
    """Griffe highlights only `Examples:`, and takes the `b` in `a, b: ...` for the type of `a`."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            text = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")
            obj.docstring.value = re.sub(r"(?m)^    \w+(, \w+)+:", as_one_name, text)


def as_one_name(names):
    return names[0].replace(", ", ",\N{NO-BREAK SPACE}")
