"""The tests of the ring, the protocol and the input again, under AddressSanitizer and UBSan."""

import subprocess

import pytest

from tests.builds import build, copy_project, run_tests

SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"
# Starting processes is slow under ASan, so tests that start many and add no C path are out.
LEFT_OUT = (
    "1024 or creator or small_ring or empty_is or (edit_is and finish) or recovered_by"
    " or paused_append or during_a_pause or killed_append_is_whole or sent_again_after_a_kill"
    " or killed_writers_lose_nothing"
)
STEPS = "tests/native/test_steps.py", "tests/native/test_arena_steps.py"
SELECTIONS = {
    "ring": ("tests/ring", "-k", f"not ({LEFT_OUT})"),
    "steps": (*STEPS, "-k", f"not ({LEFT_OUT})"),
    "values": ("tests/replay/test_dedup.py", "tests/net/test_frames.py", "-k", "not killed"),
    "ragged and edits": (
        "tests/replay/test_ragged.py",
        "tests/replay/test_native_edits.py",
        "-k",
        "any_shapes or damaged or padding or queue or native_edits",
    ),
    "network": (
        "tests/net/test_answers.py",
        "tests/net/zeromq/test_stream.py",
        "tests/net/zeromq/test_drawing_ahead.py::test_batches_are_the_samples",
        "tests/replay/test_loading.py",
        "-k",
        "test_answers or test_stream or ahead",
    ),
    "calls": (
        "tests/layout/test_input.py",
        "tests/layout/test_native_casts.py",
        "tests/tensors/test_samples.py",
        "-k",
        "not compile",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("part", SELECTIONS)
def test_no_sanitizer_objects(tmp_path, part):
    project = copy_project(tmp_path)
    build(project, *SANITIZERS.split(), "-O1", "-Wall", "-Wextra", "-Wconversion", "-Werror")
    # ASan must find the C++ runtime as it starts, or torch's first exception aborts.
    runtimes = [
        subprocess.check_output(["cc", f"-print-file-name={name}"], text=True, timeout=60).strip()
        for name in ("libasan.so", "libstdc++.so.6")
    ]
    environment = {
        "CFLAGS": SANITIZERS,
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",  # CPython keeps memory until it exits
        "PYTHONMALLOC": "malloc",
    }
    result = run_tests(
        project, "-s", "-m", "not slow", *SELECTIONS[part], env=environment, warm=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Sanitizer" not in result.stderr
