"""The tests of the ring, the protocol and the input again, under AddressSanitizer and UBSan."""

import subprocess

from tests.builds import build, copy_project, run_tests

SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"


def test_no_sanitizer_objects(tmp_path):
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
    # Starting processes is slow under ASan, so tests that start many and add no C path are out.
    left_out = (
        "empty_is or 1024 or creator or small_ring[0] or recovered_by or (edit_is and finish)"
    )
    selection = "tests/ring", "tests/native/test_steps.py", "-k", f"not ({left_out})"
    result = run_tests(project, "-s", "tests/replay/test_input.py", *selection, env=environment)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Sanitizer" not in result.stderr
