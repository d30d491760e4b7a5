"""The tests of the ring, the protocol and the input again, under AddressSanitizer and UBSan."""

import subprocess

from tests.builds import build, copy_project, run_tests

SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"


def test_no_sanitizer_objects(tmp_path):
    project = copy_project(tmp_path)
    build(project, *SANITIZERS.split(), "-Wall", "-Wextra", "-Wconversion", "-Werror")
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
    selection = "tests/ring", "tests/native/test_steps.py", "-k", "not empty_is and not 1024"
    result = run_tests(project, "-s", "tests/replay/test_input.py", *selection, env=environment)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Sanitizer" not in result.stderr
