"""What Python cannot do: atomics, robust mutexes, futexes and copies without the GIL."""

from importlib.util import find_spec
from pathlib import Path

if find_spec(f"{__name__}.core") is None:
    raise ImportError(
        f"trl_shared was imported from {str(Path(__file__).parents[2])!r}, where its C extension "
        "is not built. In a clone, build it with `pip install --editable .`; or if you have "
        "installed trl_shared, start Python in another folder"
    )
