"""Rollouts in the containers of TorchRL's language models, each made from its number."""

import torch
from tensordict import TensorDict, lazy_stack
from torchrl.data import History
from torchrl.modules.llm.policies import ChatHistory, LogProbs, Masks, Text, Tokens

from tests.replay.rows import assert_same

VOCABULARY = 11


def conversation(number, turns):
    roles = ["user", "assistant"]
    return lazy_stack(
        [History(role=roles[n % 2], content=f"{number}: turn {n} é\n") for n in range(turns)]
    )


def rollout(number):
    random = torch.Generator().manual_seed(number)
    prompt, length = 2 + number % 2, 4 + number % 5
    tokens = torch.randint(VOCABULARY, (length,), generator=random)
    return TensorDict(
        query=f"question {number // 2}",
        history=ChatHistory(
            prompt=conversation(number, 1 + number % 3), full=conversation(number, 2 + number % 3)
        ),
        text=Text(prompt=f"question {number // 2}", response="a" * number),
        tokens=Tokens(prompt=tokens[:prompt], response=tokens[prompt:], full=tokens, padded=False),
        log_probs=LogProbs(full=-torch.rand(length, generator=random), padded=False),
        masks=Masks(all_assistant_mask=torch.arange(length) >= prompt, padded=False),
        advantage=torch.full((1, 1), number - 2.5),
        next={"reward": torch.full((1, 1), number / 4), "done": torch.ones(1, dtype=torch.bool)},
    )


def assert_is_rollout(found, number):
    expected = rollout(number)
    for key in ("history", "text", "tokens", "log_probs", "masks"):
        assert type(found[key]) is type(expected[key])
    for part in ("prompt", "full"):
        ours, theirs = (getattr(data["history"], part) for data in (found, expected))
        assert (type(ours), ours.batch_size) == (History, theirs.batch_size)
        assert (ours.role, ours.content) == (theirs.role, theirs.content)
    assert found["history"].response is None
    assert (found["query"], found["text"].response) == (expected["query"], "a" * number)
    assert found["tokens"].padded is False
    for key in (("tokens", "response"), ("log_probs", "full"), ("masks", "all_assistant_mask")):
        assert_same(found.get(key), expected.get(key))
