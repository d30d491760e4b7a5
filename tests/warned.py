import contextlib

import pytest


@contextlib.contextmanager
def warns_once(pattern):
    """Even where Python's filters would show a warning every time."""
    with pytest.warns(UserWarning, match=pattern) as warned:
        yield
    assert len(warned) == 1, [str(warning.message) for warning in warned]
