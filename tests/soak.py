"""Writers, learners, savers and network clients share one buffer, and are killed and paused at
random. Every row is checked. `make soak` runs it for an hour; pytest does not."""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import trl_shared
from trl_shared import SharedPrioritizedSampler, SharedReplayBuffer, SharedSliceSampler

CAPACITY, EPISODE, SLICE = 20_000, 50, 8
TOKEN = os.urandom(16).hex()
KILLS_AN_HOUR = 10_000
MOST_GROWTH = 1.1  # of memory, from the end of the first quarter to the end

fork = multiprocessing.get_context("fork")


def rows(writers, steps):
    """Every column follows from the writer and the step."""
    mixed = (writers * 7919 + steps) % 4099
    return {
        "writer": writers,
        "step": steps,
        "episode": steps // EPISODE,
        "observation": (mixed[:, None] + np.arange(32)).astype(np.float32),
        "pixels": (mixed[:, None] + np.arange(256) // 64).astype(np.uint8),
        "frames": ((writers << 32 | steps)[:, None] + np.arange(4))[..., None].repeat(8, 2),
    }


def checked(data):
    writers, steps = (data[key].numpy().ravel() for key in ("writer", "step"))
    for key, value in rows(writers, steps).items():
        assert (data[key].numpy().reshape(value.shape) == value).all(), f"{key} is of another row"
    return writers, steps


class Roles:
    """Each method runs for ever, in a process of its own."""

    def __init__(self, rb, folder):
        self.rb, self.folder = rb, folder
        self.audited, self.port = fork.RawValue("q"), fork.RawValue("q")

    def _connect(self, **options):
        return trl_shared.rpc.connect(self.port.value, token=TOKEN, transport="network", **options)

    def server(self, *_):
        server = trl_shared.rpc.serve(self.rb, self.port.value, TOKEN)
        self.port.value = int(server.address.rpartition(":")[2])
        server.wait()

    def writer(self, number, done, rb=None):
        rb, choice = self.rb if rb is None else rb, random.Random(number)
        while True:
            while self.rb.write_count > self.audited.value + CAPACITY // 2:
                time.sleep(0.002)
            steps = done.value + np.arange(choice.randint(1, 60))
            rb.extend(rows(np.full_like(steps, number), steps))
            done.value += steps.size

    def remote_writer(self, number, done):
        self.writer(number, done, self._connect())

    def learner(self, _, done, rb=None):
        rb = self.rb if rb is None else rb
        rb.set_sampler(SharedPrioritizedSampler())
        while True:
            checked(batch := rb.sample(64, wait=True, timeout=60))
            assert ((batch["priority_weight"] > 0) & (batch["priority_weight"] <= 1)).all()
            rb.update_tensordict_priority(batch.set("td_error", torch.rand(64)))
            patch = {"pixels": batch["pixels"][:2]}
            place = {"index": batch["index"][:2], "generation": batch["index_generation"][:2]}
            with contextlib.suppress(ConnectionError):  # an edit is not sent twice
                rb.update_if_present(**place, patch=patch)
            done.value += 1

    def sampler(self, _, done):
        while True:
            checked(self.rb.sample(1024))
            done.value += 1

    def remote_learner(self, number, done):
        self.learner(number, done, self._connect())

    def slicer(self, _, done):
        self.rb.set_sampler(SharedSliceSampler(SLICE))
        while True:
            found = checked(self.rb.sample(8 * SLICE, wait=True, timeout=60))
            writers, steps = (column.reshape(-1, SLICE) for column in found)
            assert not np.diff(writers).any()
            assert (np.diff(steps) == 1).all()
            assert not np.diff(steps // EPISODE).any()
            done.value += 1

    def saver(self, _, done):
        while True:
            if any(Path(self.folder).glob("storage")):  # what the last one left, killed or not
                with trl_shared.load(self.folder, timeout=60) as loaded:
                    checked(loaded[:])
            self.rb.dumps(self.folder, timeout=60)
            done.value += 1


class Worker:
    numbers = itertools.count(1)

    def __init__(self, role):
        self.role, self.number, self.done = role, next(self.numbers), fork.RawValue("q")
        self.process = fork.Process(target=role, args=(self.number, self.done), daemon=True)
        self.process.start()
        os.setpriority(os.PRIO_PROCESS, self.process.pid, 10)  # or few kills would get their turn

    def kill(self):
        assert self.process.is_alive(), f"a {self.role.__name__} has failed"
        self.process.kill()
        self.process.join(60)
        self.process.close()


def audit(roles, next_steps):
    """Reads each row once. A writer's steps must come in order, with none missing or doubled."""
    end = roles.rb.write_count
    writers, steps = checked(roles.rb[np.arange(roles.audited.value, end) % CAPACITY])
    for writer in np.unique(writers).tolist():
        own, first = steps[writers == writer], next_steps.get(writer, 0)
        assert (own == first + np.arange(own.size)).all(), f"writer {writer} after step {first}"
        next_steps[writer] = first + own.size
    roles.audited.value = end


def footprint(workers, shared):
    """Of the processes that are never killed, and of the buffer's files."""
    pids = [os.getpid(), *(worker.process.pid for worker in workers)]
    status = "".join(Path(f"/proc/{pid}/status").read_text() for pid in pids)
    lines = list(map(str.split, status.splitlines()))
    size = 0
    for parent, _, names in os.walk(shared):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                size += os.stat(f"{parent}/{name}").st_blocks * 512
    return {
        "private MiB": sum(int(line[1]) for line in lines if line[0] == "RssAnon:") / 1024,
        "shared MiB": size / 2**20,
        "descriptors": sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids),
    }


def soak(seconds, seed, folder):
    rb = SharedReplayBuffer(CAPACITY, compress=["pixels"], dedup={"frames": 0})
    rb.extend(rows(np.zeros(100, np.int64), np.arange(100)))
    roles, choice, next_steps = Roles(rb, folder), random.Random(seed), {}
    victims = [Worker(roles.server)]
    while not roles.port.value:
        time.sleep(0.01)
    usual = roles.writer, roles.remote_writer, roles.learner, roles.remote_learner
    usual += roles.slicer, roles.sampler
    steady = list(map(Worker, usual))
    victims += map(Worker, (*usual, roles.writer, roles.saver))
    odds = [0.1, *[1] * len(usual), 1, 0.2]  # the slow ones must get somewhere

    start, kills, marks, work = time.monotonic(), 0, [], {}
    while (elapsed := time.monotonic() - start) < seconds:
        paused = choice.choice(steady + victims).process.pid
        os.kill(paused, signal.SIGSTOP)
        time.sleep(choice.random() / 20)
        victim = victims[place := choice.choices(range(len(victims)), odds)[0]]
        os.kill(paused, signal.SIGCONT)
        victim.kill()
        audit(roles, next_steps)
        if "writer" in (name := victim.role.__name__):
            assert next_steps.get(victim.number, 0) >= victim.done.value, "a write was lost"
        assert all(worker.process.is_alive() for worker in steady), "a steady worker has failed"
        work[name] = work.get(name, 0) + victim.done.value
        victims[place], kills = Worker(victim.role), kills + 1
        if elapsed > seconds * (len(marks) + 1) / 21:
            marks.append(footprint(steady, rb.storage._rows.store.segment.path))
            figures = ", ".join(f"{value:,.0f} {name}" for name, value in marks[-1].items())
            print(
                f"{elapsed:5.0f} s: {kills:,} kills, {rb.write_count:,} rows, {figures}", flush=True
            )
    for worker in steady + victims:
        worker.kill()
    audit(roles, next_steps)
    print(f"{kills:,} kills; {roles.audited.value:,} rows verified; the victims' work: {work}")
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
    with tempfile.TemporaryDirectory() as scratch:
        soak(60 * options.minutes, options.seed, scratch)
