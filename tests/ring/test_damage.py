"""G9: damaged files give an error, never a crash or a hang."""

import contextlib
import json
import os
import random

import pytest

from tests.ring.rows import append, edit, make_ring, read, reopen
from tests.ring.values import frames_in, make_frame_ring, write_frames
from trl_shared.ring.local.trimming import trim

FILES = [
    *("control", "meta.json", "schema.json", "limit.json", "journal-0"),
    *(f"columns-*/{name}" for name in ("1", "stamps", "edited", "priorities")),
]


@pytest.fixture
def folder():
    ring = make_ring(1000, name="ring")
    append(ring, range(1, 1000))
    ring.close()
    return ring.segment.path


def use():
    ring = reopen("ring")
    append(ring, range(1, 1000), timeout=0)
    edit(ring, [ring.state().cursor - 1], [999], 1, timeout=0)
    read(ring, range(ring.size()))


@pytest.mark.parametrize("pattern", FILES)
@pytest.mark.parametrize("harm", [lambda path: os.truncate(path, 20), os.unlink])
def test_file_cut_short_or_missing(folder, pattern, harm, processes):
    harm(next(folder.glob(pattern)))
    with pytest.raises(OSError, match="damaged"):
        processes.call(use)


@pytest.mark.parametrize("file", ["meta.json", "schema.json"])
@pytest.mark.parametrize("value", [None, -1, "../x", [[]], {"max_size": 7}, 2.5])
def test_altered_record(folder, file, value):
    original = (folder / file).read_text()
    for key in json.loads(original).keys() - {"name", "defaults"}:
        (folder / file).write_text(json.dumps(json.loads(original) | {key: value}))
        if (key, value) != ("structure", None):
            with pytest.raises(OSError, match="damaged"):
                use()


@pytest.mark.parametrize("text", ["", "[]", "[" * 100_000, "\udcff"], ids=range(4))
def test_record_that_is_no_object(folder, text):
    (folder / "meta.json").write_text(text, errors="surrogateescape")
    with pytest.raises(OSError, match="damaged"):
        use()


def test_newer_format_says_to_upgrade(folder):
    record = json.loads((folder / "meta.json").read_text())
    (folder / "meta.json").write_text(json.dumps(record | {"format": 99}))
    with pytest.raises(OSError, match="upgrade trl_shared"):
        use()


def test_random_words_in_the_control_file_crash_nothing(folder, processes):
    path, choice = folder / "control", random.Random(0)
    original = path.read_bytes()
    # The header, the first statuses, and the first journal: the words that are in use.
    words = [*range(0, 36), *range(288, 328)]
    number = 1 << 11

    def try_many():
        refused = 0
        for _ in range(1500):
            data = bytearray(original)
            for word in choice.sample(words, choice.randint(1, 4)):
                values = 0, 1, 2, 64, 999, number + 1, number + 2, number + 6, 2**63, 2**64 - 1
                value = choice.choice([*values, choice.getrandbits(choice.randint(1, 64))])
                data[8 * word : 8 * word + 8] = value.to_bytes(8, "little")
            with open(path, "r+b") as file:
                file.write(data)
            # Counts that are altered but possible give other rows, which only a checksum would see.
            with contextlib.suppress(AssertionError):
                try:
                    use()
                except (OSError, RuntimeError, IndexError):
                    refused += 1
        return refused

    assert processes.call(try_many) > 100


# Of each file of an arena, the words that are in use.
ARENA_WORDS = {
    "columns-*/arena-control": [0, 1, *range(8, 24), *range(4104, 4124)],
    "columns-*/0": range(16),
    "columns-*/bases": range(8),
    "columns-*/hints": range(4096),
    "columns-*/arena": range(2048),
}


@pytest.fixture
def arena_folder():
    ring = make_frame_ring(8)
    for number in range(20):
        write_frames(ring, [number])
    ring.close()
    return ring.segment.path


def use_arena():
    ring = reopen("ring")
    frames_in(ring)
    write_frames(ring, [19, 30, 31])
    trim(ring, 0)
    frames_in(ring)


@pytest.mark.parametrize("pattern", ARENA_WORDS)
@pytest.mark.parametrize("harm", [lambda path: os.truncate(path, 20), os.unlink])
def test_arena_file_cut_short_or_missing(arena_folder, pattern, harm, processes):
    harm(next(arena_folder.glob(pattern)))
    with pytest.raises(OSError, match="damaged"):
        processes.call(use_arena)


def test_random_words_in_the_arenas_files_crash_nothing(arena_folder, processes):
    choice = random.Random(0)
    originals = {path: path.read_bytes() for path in arena_folder.rglob("*") if path.is_file()}
    del originals[arena_folder / "meta.json"]

    def try_many():
        refused = 0
        for _ in range(1000):
            changed = {path: bytearray(data) for path, data in originals.items()}
            for pattern in choice.choices(list(ARENA_WORDS), [6, 2, 1, 1, 1], k=3):
                values = 0, 1, 3000, 4096, 4097, 50_000, 2**40, 2**63, 2**63 + 1, 2**64 - 1
                value = choice.choice([*values, choice.getrandbits(choice.randint(1, 64))])
                place = 8 * choice.choice(ARENA_WORDS[pattern])
                changed[next(arena_folder.glob(pattern))][place : place + 8] = value.to_bytes(
                    8, "little"
                )
            for path, data in changed.items():
                path.write_bytes(data)
            with contextlib.suppress(AssertionError):
                try:
                    use_arena()
                except (OSError, RuntimeError):
                    refused += 1
        return refused

    assert processes.call(try_many) > 100
