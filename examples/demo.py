"""Five actors write CartPole steps to one buffer while a learner samples it. One actor is killed.

The learner replays every sampled step in Gymnasium, so a torn or mixed row would show.
"""

import argparse
import multiprocessing
import time

import gymnasium
import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import TensorDictReplayBuffer

from trl_shared import SharedStorage

ACTORS, STEPS_PER_WRITE, BATCH_SIZE, CAPACITY = 5, 40, 256, 200_000


def actor(rb, number, written):
    env = gymnasium.make("CartPole-v1")
    env.action_space.seed(number)
    observation, _ = env.reset(seed=number)
    while rb.is_alive:
        steps = []
        for _ in range(STEPS_PER_WRITE):
            action = env.action_space.sample()
            after, reward, terminated, truncated, _ = env.step(action)
            steps.append((observation, action, after, reward, terminated))
            observation = env.reset()[0] if terminated or truncated else after
        observations, actions, afters, rewards, dones = map(np.array, zip(*steps, strict=True))
        batch = TensorDict(
            actor=torch.full((STEPS_PER_WRITE,), number),
            step=torch.arange(STEPS_PER_WRITE) + written[number],
            observation=observations,
            action=actions,
            next={"observation": afters, "reward": rewards, "done": dones},
            batch_size=[STEPS_PER_WRITE],
        )
        try:
            rb.extend(batch)
        except RuntimeError:
            if rb.is_alive:
                raise
        else:
            written[number] += STEPS_PER_WRITE


def count_wrong_rows(batch, physics):
    physics.reset()
    physics.state = batch["observation"].double().numpy().T
    expected, *_ = physics.step(batch["action"].numpy())
    return int((np.abs(expected - batch["next", "observation"].numpy()) > 1e-4).any(1).sum())


def count_gaps(rows):
    """Each actor's steps must be in the buffer once each, with none missing."""
    steps = (rows["step"][rows["actor"] == number].sort().values for number in range(ACTORS))
    return sum(int((numbers.diff() != 1).sum()) for numbers in steps)


def main(seconds):
    torch.set_num_threads(1)
    rb = TensorDictReplayBuffer(storage=SharedStorage(CAPACITY), batch_size=BATCH_SIZE)

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["gymnasium", "torchrl.data"])  # import once, not five times
    written = context.RawArray("q", ACTORS)  # only to check the buffer's own count
    actors = [
        context.Process(target=actor, args=(rb, number, written), daemon=True)
        for number in range(ACTORS)
    ]
    print(f"Starting {ACTORS} actors...", flush=True)
    for process in actors:
        process.start()
    while not all(written):
        assert all(process.is_alive() for process in actors), "an actor failed to start"
        time.sleep(0.1)

    physics = gymnasium.make_vec("CartPole-v1", BATCH_SIZE).unwrapped
    wrong, start = 0, time.monotonic()
    for second in range(1, seconds + 1):
        while time.monotonic() - start < second:
            wrong += count_wrong_rows(rb.sample(wait=True, timeout=30), physics)
        stats = rb.stats()
        print(
            f"{second:3} s  actors {sum(process.is_alive() for process in actors)}  "
            f"written {stats['write_count']:>10,}  sampled {stats['samples_returned']:>10,}",
            flush=True,
        )
        if second == seconds // 2:
            print(f"       kill -9 {actors[0].pid} (actor 0)", flush=True)
            actors[0].kill()
            at_kill = rb.write_count

    rb.shutdown()
    for process in actors:
        process.join(30)
    gaps, unreported = count_gaps(rb[:]), rb.write_count - sum(written)
    print(
        f"Written:  {rb.write_count:,} steps, {rb.write_count - at_kill:,} of them after the kill"
    )
    print(f"Sampled:  {rb.stats()['samples_returned']:,} rows, each replayed in Gymnasium")
    print(f"Verified: {wrong} wrong rows; {gaps} lost or doubled among the last {len(rb):,}")
    # The victim may have died between its last write and its count of it.
    survived = [process.exitcode for process in actors[1:]] == [0] * (ACTORS - 1)
    if wrong or gaps or unreported not in (0, STEPS_PER_WRITE) or not survived:
        raise SystemExit("The demo failed.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=10, choices=range(2, 3601), metavar="N")
    main(parser.parse_args().seconds)
