"""Writers, learners, savers and network clients share two buffers, and are killed and paused at
random. Every row is checked."""

import argparse
import collections
import contextlib
import ctypes
import itertools
import os
import random
import signal
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch

import trl_shared
from tests.soak.roles import Roles, fork

KILLS_AN_HOUR, KILLS_AT_ONCE = 10_000, 4
MOST_GROWTH = 1.1  # of memory, from the end of the first quarter to the end
SYS_PROCESS_MRELEASE = 448
STEADY = "writer", "remote_writer", "learner", "sampler"
# The odds of being the next to die. The slow ones must get somewhere.
VICTIMS = {"server": 0.1, "saver": 0.2, "slicer": 1, "sampler": 1, "learner": 1}
VICTIMS |= {"remote_learner": 1, "writer": 2, "remote_writer": 1, "numpy_writer": 1}


class Worker:
    numbers = itertools.count(1)

    def __init__(self, roles, role):
        self.roles, self.role = roles, role
        self.number, self.done = next(self.numbers), fork.RawValue("q")
        arguments = self.number, self.done
        self.process = fork.Process(target=getattr(roles, role), args=arguments, daemon=True)
        self.process.start()
        if role != "server":  # whose clients are waiting for it
            os.setpriority(os.PRIO_PROCESS, self.process.pid, 10)  # so that kills get their turn

    def kill(self, reaps=False):
        """Reaping frees its memory before it has ended, as the killers of greedy processes do.
        Returns whether that happened."""
        assert self.process.is_alive(), f"a {self.role} of {self.roles.name} has failed"
        with contextlib.suppress(PermissionError):  # it ends sooner with a full share of a core
            os.setpriority(os.PRIO_PROCESS, self.process.pid, 0)
        handle = os.pidfd_open(self.process.pid)
        self.process.kill()
        is_reaped = reaps and ctypes.CDLL(None).syscall(SYS_PROCESS_MRELEASE, handle, 0) == 0
        os.close(handle)
        return is_reaped

    def join(self):
        self.process.join(60)
        self.process.close()


def footprint(workers, buffers):
    """Of the processes that are never killed, and of the buffers' files."""
    pids = [os.getpid(), *(worker.process.pid for worker in workers)]
    status = "".join(Path(f"/proc/{pid}/status").read_text() for pid in pids)
    lines = list(map(str.split, status.splitlines()))
    size = 0
    folders = (roles.rb.storage._rows.store.segment.path for roles in buffers)
    for parent, _, names in itertools.chain(*map(os.walk, folders)):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                size += os.stat(f"{parent}/{name}").st_blocks * 512
    return {
        "private MiB": sum(int(line[1]) for line in lines if line[0] == "RssAnon:") / 1024,
        "shared MiB": size / 2**20,
        "descriptors": sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids),
    }


def soak(seconds, seed, buffers):
    victims, choice = [Worker(roles, "server") for roles in buffers], random.Random(seed)
    while not all(roles.port.value for roles in buffers):
        time.sleep(0.01)
    steady = [Worker(roles, role) for roles in buffers for role in STEADY]
    victims += [Worker(roles, role) for roles in buffers for role in VICTIMS if role != "server"]
    odds = [VICTIMS[victim.role] for victim in victims]

    start, kills, reaped, marks, work = time.monotonic(), 0, 0, [], collections.Counter()
    while (elapsed := time.monotonic() - start) < seconds:
        paused = choice.choice(steady + victims).process.pid
        os.kill(paused, signal.SIGSTOP)
        time.sleep(choice.random() / 20)
        places = sorted(set(choice.choices(range(len(victims)), odds, k=KILLS_AT_ONCE)))
        os.kill(paused, signal.SIGCONT)
        for victim in (dead := [victims[place] for place in places]):
            reaped += victim.kill(reaps="writer" in victim.role and choice.random() < 0.5)
        for victim in dead:
            victim.join()
        for roles in buffers:
            roles.audit()
        for place, victim in zip(places, dead, strict=True):
            if "writer" in victim.role:
                written = victim.roles.next_steps.get(victim.number, 0)
                assert written >= victim.done.value, "a write was lost"
            work[victim.role] += victim.done.value
            victims[place], kills = Worker(victim.roles, victim.role), kills + 1
        failed = [worker.role for worker in steady + victims if not worker.process.is_alive()]
        assert not failed, f"these have failed: {failed}"
        if elapsed > seconds * (len(marks) + 1) / 21:
            marks.append(footprint(steady, buffers))
            figures = ", ".join(f"{value:,.0f} {name}" for name, value in marks[-1].items())
            print(f"{elapsed:5.0f} s: {kills:,} kills, {figures}", flush=True)
    for worker in steady + victims:
        worker.kill()
        worker.join()
    for roles in buffers:
        roles.audit()
        keys = len(roles.rb[0].keys())
        print(f"{roles.name}: {roles.audited.value:,} rows verified, with {keys} keys")
    print(f"{kills:,} kills, {reaped:,} of them reaped; the victims' work: {dict(work)}")
    for name in marks[0]:
        early, late = (
            np.median([mark[name] for mark in part]) for part in (marks[4:9], marks[-5:])
        )
        if late > MOST_GROWTH * early:
            sys.exit(f"{name} grew from {early:,.0f} to {late:,.0f}")
    if kills < KILLS_AN_HOUR * seconds / 3600:
        sys.exit(f"that is fewer than {KILLS_AN_HOUR:,} kills an hour; is the machine busy?")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "adding column")
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as names:
        both = [Roles(scratch, is_coded) for is_coded in (False, True)]
        for each in both:
            names.callback(trl_shared.unlink, each.name)
        soak(60 * options.minutes, options.seed, both)
