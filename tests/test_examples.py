"""Each example runs, with the real component that it shows."""

import functools
import os
import re
import signal
import socket
import subprocess
import sys

import pytest

import trl_shared
from tests.conftest import ROOT
from tests.processes import DEADLINE, output_of, wait_for, warm_python
from tests.test_docs import RUN_AS_SCRIPT


@pytest.fixture
def run(tmp_path, shared_dir):
    def run(script, *arguments, by=subprocess.run):
        python = warm_python() if by is subprocess.run else sys.executable
        command = [python, ROOT / "examples" / script, *arguments]
        done = by(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_producers_go_on_when_one_is_killed(run, shared_dir):
    assert re.findall(r"\[.*]", run("producers.py")) == ["[0, 1, 2]", "[1, 2]"]
    assert not os.listdir(shared_dir)


@pytest.mark.parametrize("optimizer", ["adam", pytest.param("sgd", marks=pytest.mark.slow)])
def test_hogwild_workers_fit_the_parents_model(run, optimizer):
    _, error, _, steps, _ = run("hogwild.py", f"--optimizer={optimizer}").split()
    assert float(error) < 0.05
    assert steps == "800"


def test_actors_feed_stable_baselines3(run, shared_dir):
    assert run("sb3_actors.py", "--steps=110").startswith("330 steps")
    assert not os.listdir(shared_dir)


def test_preempted_job_goes_on_from_its_checkpoint(run, processes, tmp_path, shared_dir):
    script, folder = ROOT / "examples/preempted.py", tmp_path / "job"
    job = processes.program(RUN_AS_SCRIPT, script, folder, "--updates=10000000", warm=True)
    with trl_shared.attach("job", timeout=DEADLINE) as rb:
        wait_for(lambda: len(rb) > 20)
    job.terminate()
    output, errors = job.communicate(timeout=DEADLINE)
    assert job.returncode == 128 + signal.SIGTERM, errors
    assert not os.listdir(shared_dir)

    saved = int(output.split()[-2])
    assert saved > 20
    assert run("preempted.py", folder, f"--updates={saved + 5}").splitlines() == [
        f"Starting at update {saved} with {saved} rows",
        f"Saved at update {saved + 5} with {saved + 5} rows",
    ]


@pytest.mark.slow
def test_training_saves_curves_that_can_be_drawn(run, tmp_path):
    for script in ("dqn_cartpole", "sac_pendulum"):
        assert "mean return" in run(f"training/{script}.py", "--frames=1200")
        assert len((tmp_path / f"{script}-shared-0.csv").read_text().splitlines()) > 2
    run("training/plot.py")
    assert (tmp_path / "curves.png").stat().st_size > 5000


@pytest.mark.slow
def test_loading(run):
    assert "up to step 99" in run("loading.py").splitlines()[-1]


def test_start_states_under_multiprocessing(run, shared_dir):
    output = run("start_states.py")
    assert output.count("loads the states") == 1
    assert "4 different starts" in output
    assert not os.listdir(shared_dir)


@pytest.mark.slow
def test_start_states_under_ray(run, run_with_ray):
    assert "2 different starts" in run("start_states.py", "--ray", "--workers=2", by=run_with_ray)


@pytest.mark.slow
def test_ray_actors(run, run_with_ray):
    assert "20000 rows written" in run("ray_actors.py", "--actors=2", by=run_with_ray)


def test_async_q_learning_learns(run):
    last = run("async_q_learning.py", "--goal=60").splitlines()[-1]
    assert int(last.split()[2]) >= 60


@pytest.mark.slow
def test_language_model_learns_though_a_generator_is_killed(run):
    first, *lines, last = run("async_grpo.py").splitlines()
    assert "Killed a generator" in (first, *lines)
    assert float(last.split()[1]) >= 0.9


@pytest.mark.slow
def test_numpy_actors_teach_a_learner_though_one_is_killed(processes):
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        address = f"127.0.0.1:{placeholder.getsockname()[1]}"
    script = ROOT / "examples/numpy_actors.py"
    learner = processes.program(
        RUN_AS_SCRIPT, script, "--address", address, "--actors=0", warm=True
    )
    start_actor = functools.partial(processes.program, RUN_AS_SCRIPT, script, "--address", address)
    victim = start_actor("--act")
    with trl_shared.numpy.connect(address, kind="buffer") as rb:
        wait_for(lambda: len(rb) > 2000)
    victim.kill()
    actor = start_actor("--act")
    assert float(learner.communicate(timeout=200)[0].split()[1]) > 400
    assert output_of(actor) == ""


@pytest.mark.slow
def test_atari(run):
    last = run("atari.py", "--steps=3000", "--actors=2").splitlines()[-1]
    assert last.split()[:2] == ["3,000", "steps"]
    assert int(last.split()[3]) < 10  # MB, of 170


@pytest.mark.slow
@pytest.mark.parametrize("script", ["recurrent_q_learning.py", "hindsight.py"])
def test_learners_on_episodes_solve_their_tasks(run, script):
    assert float(run(script).split()[1]) >= 0.9
