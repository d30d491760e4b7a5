"""`SharedStorage(n, ragged=True)` stands in for `LazyStackStorage(n)` in TorchRL's GRPO."""

import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torch import nn
from torchrl.data import History, LazyStackStorage, ReplayBuffer
from torchrl.modules.distributions import LLMMaskedCategorical
from torchrl.objectives.llm import GRPOLoss, MCAdvantage

import trl_shared
from tests.processes import output_of
from tests.replay.chats import VOCABULARY, assert_is_rollout, rollout
from tests.replay.rows import assert_same
from trl_shared import SharedReplayBuffer, SharedStorage

LEFT = {"as_padded_tensor": True, "padding_side": "left"}


@pytest.mark.parametrize("first", [[0], [3, 3], [1, 2, 0]])
def test_containers_come_back_whatever_was_written_first(first):
    rb = SharedReplayBuffer(9, ragged=True)
    rb.extend(lazy_stack([rollout(number) for number in first]))
    rb.add(rollout(4))
    rb.extend([rollout(5), rollout(6)])
    for position, number in enumerate([*first, 4, 5, 6]):
        assert_is_rollout(rb[position], number)
        assert_is_rollout(rb[:][position], number)


def test_conversation_keeps_its_tool_calls_and_parts():
    parts = [{"type": "text", "text": "look"}, {"type": "image", "url": "cat.png"}]
    chats = [
        [{"role": "user", "content": "hello"}],
        [{"role": "user", "content": parts}, {"role": "assistant", "content": "a cat"}],
    ]
    histories = [History.from_chats([chat])[0] for chat in chats]
    histories[1][1].tool_calls = [{"name": "search", "arguments": {"for": "cat"}}]
    rb = SharedReplayBuffer(4, ragged=True)
    for history in histories:
        rb.add(TensorDict(history=history))
    for found, expected in zip(rb[:].unbind(0), histories, strict=True):
        assert repr(found["history"]) == repr(expected.to("cpu"))
        assert found["history"].role == expected.role
    assert rb[1]["history"][0].content.tolist() == histories[1][0].content.tolist()
    assert rb[1]["history"][1].tool_calls == histories[1][1].tool_calls


def test_conversations_go_through_edits_and_checkpoints(tmp_path):
    rb = SharedReplayBuffer(3, ragged=True)
    rb.extend([rollout(number) for number in range(3)])
    rb[1] = rollout(8)
    rb.dumps(tmp_path / "saved")
    for found, number in zip(trl_shared.load(tmp_path / "saved")[:], [0, 8, 2], strict=True):
        assert_is_rollout(found, number)


def test_padded_batch_keeps_its_conversations():
    rb = SharedReplayBuffer(4, ragged=True, ragged_as="padded", padding_side="left")
    rb.extend(rows := lazy_stack([rollout(number) for number in range(3)]))
    found = rb[:]
    assert_same(found["tokens"].full, rows.get(("tokens", "full"), **LEFT))
    assert found["lengths", "tokens", "full"].tolist() == [4, 5, 6]
    assert [len(history) for history in found["history"].full.unbind(0)] == [2, 3, 4]


class Bigrams(nn.Module):
    def __init__(self):
        super().__init__()
        self.logits = nn.Embedding(VOCABULARY, VOCABULARY)

    def get_dist(self, data, logits_key):
        logits = self.logits(data.get(("tokens", "full"), **LEFT).roll(1, -1))
        return LLMMaskedCategorical(logits, data.get(("masks", "all_assistant_mask"), **LEFT))


@pytest.mark.local_only("it compares storages")
def test_grpo_computes_the_same_advantages_and_loss():
    loss, results = GRPOLoss(Bigrams()), []
    for storage in (LazyStackStorage(8), SharedStorage(8, ragged=True)):
        rb = ReplayBuffer(storage=storage, transform=MCAdvantage(grpo_size=2), batch_size=16)
        for number in (0, 2, 1, 4, 3, 5, 6):
            rb.extend(lazy_stack([rollout(number).exclude("advantage")]))
        assert len(rb) == 6
        torch.manual_seed(0)
        results.append(loss(rb.sample()).to_tensordict(retain_none=False))
    assert results[0]["loss_objective"].abs() > 0
    assert_same(*results)


@pytest.mark.local_only("it starts another program")
@pytest.mark.slow
def test_reader_needs_to_import_no_class(processes):
    rb = SharedReplayBuffer(4, ragged=True, name="chats")
    rb.add(rollout(1))
    source = """
        import trl_shared
        row = trl_shared.attach("chats")[0]
        print(type(row["tokens"]).__name__, row["history"].full[2].role)
    """
    assert output_of(processes.program(source, warm=True)).split() == ["Tokens", "user"]
