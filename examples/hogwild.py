"""Hogwild (Niu et al. 2011): four workers fit one model, and take no lock."""

import argparse
import multiprocessing as mp

import torch
from torch import nn

from trl_shared.hogwild import SharedAdam, SharedCounter

TRUE_WEIGHTS = torch.linspace(-1, 1, 8)


def work(model, optimizer, steps, seed):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    for _ in range(200):
        inputs = torch.randn(32, 8)
        optimizer.zero_grad()  # this worker's gradients, and nobody else's
        nn.functional.mse_loss(model(inputs)[:, 0], inputs @ TRUE_WEIGHTS).backward()
        optimizer.step()
        steps.add()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizer", default="adam", choices=["adam", "sgd"])
    options = parser.parse_args()

    model, steps = nn.Linear(8, 1), SharedCounter()
    if options.optimizer == "sgd":  # it has no state to share, so torch's own will do
        optimizer = torch.optim.SGD(model.share_memory().parameters(), lr=0.01)
    else:
        optimizer = SharedAdam(model.parameters(), lr=0.01)

    workers = [mp.Process(target=work, args=(model, optimizer, steps, seed)) for seed in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    error = (model.weight - TRUE_WEIGHTS).abs().max()
    print(f"Error {error:.4f} after {steps.value} steps")
