"""What the soak's processes do to one buffer."""

import contextlib
import multiprocessing
import os
import random
import time
from pathlib import Path

import numpy as np
import torch

import trl_shared
from tests.soak.rows import CODED, EPISODE, checked, rows
from trl_shared import SharedPrioritizedSampler, SharedReplayBuffer, SharedSliceSampler

CAPACITY, SLICE = 20_000, 8
TOKEN = os.urandom(16).hex()
PADDED = {"ragged_as": "padded"}
WAIT = {"wait": True, "timeout": 60}

fork = multiprocessing.get_context("fork")


class Roles:
    """Each public method but `audit` runs for ever, in a process of its own.

    A plain buffer takes the extension's fast paths, and a coded one the arena's.
    """

    def __init__(self, folder, is_coded):
        self.name, self._is_coded = (
            f"soak-{os.getpid()}-{'coded' if is_coded else 'plain'}",
            is_coded,
        )
        self.rb = SharedReplayBuffer(
            CAPACITY, name=self.name, **PADDED, **CODED if is_coded else {}
        )
        self.rb.extend(rows(0, np.arange(100), is_coded))
        self.audited, self.port = fork.RawValue("q"), fork.RawValue("q")
        self.next_steps, self._folder = {}, Path(folder, self.name)

    def audit(self):
        """Reads each row once. A writer's steps must come in order, each once."""
        end = self.rb.write_count
        writers, steps = checked(self.rb[np.arange(self.audited.value, end) % CAPACITY])
        for writer in np.unique(writers).tolist():
            own, first = steps[writers == writer], self.next_steps.get(writer, 0)
            assert (own == first + np.arange(own.size)).all(), f"writer {writer} after step {first}"
            self.next_steps[writer] = first + own.size
        self.audited.value = end

    def _connect(self, face=trl_shared.rpc):
        return face.connect(self.port.value, token=TOKEN, transport="network", timeout=60, **PADDED)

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
            rb.extend(rows(number, steps, self._is_coded))
            done.value += steps.size

    def remote_writer(self, number, done):
        self.writer(number, done, self._connect())

    def numpy_writer(self, number, done):
        rb = self._connect(trl_shared.numpy) if number % 2 else trl_shared.numpy.attach(self.name)
        self.writer(number, done, rb)

    def learner(self, _, done, rb=None):
        rb = self.rb if rb is None else rb
        rb.set_sampler(SharedPrioritizedSampler())
        for batch in rb.batches(64, timeout=60):
            checked(batch)
            assert ((batch["priority_weight"] > 0) & (batch["priority_weight"] <= 1)).all()
            rb.update_tensordict_priority(batch.set("td_error", torch.rand(64)))
            patch = {"pixels": batch["pixels"][:2]}
            place = {"index": batch["index"][:2], "generation": batch["index_generation"][:2]}
            with contextlib.suppress(ConnectionError):  # an edit is not sent twice
                rb.update_if_present(**place, patch=patch)
            done.value += 1

    def remote_learner(self, number, done):
        self.learner(number, done, self._connect())

    def sampler(self, number, done):
        """Uniform samples, by each way that there is to draw them."""
        remote, arrays = self._connect(), trl_shared.numpy.attach(self.name, **PADDED)
        streams = [rb.batches(256, timeout=60) for rb in (self.rb, remote)]
        while True:
            for batch in (self.rb.sample(1024), remote.sample(64), arrays.sample(64)):
                checked(batch)
            for stream in streams:
                checked(next(stream))
            done.value += 1

    def slicer(self, _, done):
        self.rb.set_sampler(SharedSliceSampler(SLICE))
        while True:
            found = checked(self.rb.sample(8 * SLICE, **WAIT))
            writers, steps = (column.reshape(-1, SLICE) for column in found)
            assert not np.diff(writers).any()
            assert (np.diff(steps) == 1).all()
            assert not np.diff(steps // EPISODE).any()
            done.value += 1

    def saver(self, _, done):
        while True:
            if any(self._folder.glob("storage")):  # what the last one left, killed or not
                with trl_shared.load(self._folder, timeout=60, **PADDED) as loaded:
                    checked(loaded[:])
            self.rb.dumps(self._folder, timeout=60)
            done.value += 1
