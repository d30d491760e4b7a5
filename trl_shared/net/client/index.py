"""A sampler's index that the server keeps, so that a draw is one request."""

import functools
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from trl_shared._native import core
from trl_shared.net import payloads
from trl_shared.net.client.connection import ConnectedRing
from trl_shared.ring import admission, packed
from trl_shared.ring.sampler_index import (
    COUNTED,
    LISTED_WORDS,
    UNCOUNTED,
    UNIFORM,
    DrawOptions,
    EpisodeColumns,
    IndexStats,
    Integers,
    Output,
    SamplerIndex,
    SamplerParams,
    answer_words,
)
from trl_shared.ring.schema import PIECE_BYTES, WORD, Schema

_UNIFORM = (False, None), UNIFORM, COUNTED


@functools.lru_cache(maxsize=16)
def _order(*settings: Any) -> str:
    """What stays the same from draw to draw, as text that both sides can cache."""
    return json.dumps(settings)


class RemoteIndex(SamplerIndex):
    store: ConnectedRing

    def __init__(
        self, ring: ConnectedRing, prioritized: bool, episodes: EpisodeColumns | None
    ) -> None:
        self.store = ring
        self._kind = prioritized, episodes

    def stats(self, params: SamplerParams, count: int) -> IndexStats:
        ring, self.last_params = self.store, params
        asked = 0 if ring.is_exempt else count
        found = IndexStats(
            *ring.session.call("survey", ring.session.who, self._kind, params, asked)[0]
        )
        return (
            found
            if asked == count
            else found._replace(allowed=count * admission.allows(ring, count))
        )

    def draw(
        self,
        params: SamplerParams,
        count: int,
        seed: int,
        output: Output,
        options: DrawOptions = UNCOUNTED,
    ) -> int:
        ring, self.last_params = self.store, params
        if options.takes and ring.is_exempt:

            def draw() -> tuple[int, int]:
                drawn = self.draw(params, count, seed, output, options._replace(takes=False))
                return drawn, drawn * params.length

            return admission.take(ring, count * params.length, draw, calls=options.calls)
        if is_queue := options.takes and ring.is_queue:
            ring.check_writable()
        request, sizes = self._request(params, count, seed, output, options)
        schema, blobs = output.schema, output.blobs

        def into() -> packed.Pieces:
            return packed.Pieces(output.allocate(), sizes)

        if not ring.is_unlimited:
            output.allocate()  # G5: a lack of memory must not cost a claim
        answer = ring.session.ask(*request, None, 0, is_queue, None if schema.coded else into)
        # Whatever the server says, the output holds no more than `count`.
        drawn = min(answer.result, count)
        if drawn and type(answer.payload) is not packed.Pieces:
            sizes = sizes if drawn == count else [size // count * drawn for size in sizes]
            payloads.unpack(packed.given(answer.payload), schema, output.allocate(), sizes, blobs)
        return drawn

    def can_begin(self, schema: Schema) -> bool:
        return self.store.is_unlimited and self.store.session.link.can_begin and not schema.coded

    def begin(
        self, params: SamplerParams, count: int, seed: int, output: Output, options: DrawOptions
    ) -> Callable[[], bool] | None:
        request, sizes = self._request(params, count, seed, output, options)
        self.last_params, into = params, packed.Pieces(output.allocate(), sizes)
        return self.store.session.begin(*request, count, into, output)

    def _request(
        self, params: SamplerParams, count: int, seed: int, output: Output, options: DrawOptions
    ) -> tuple[tuple[str, Any], list[int]]:
        """Its name and arguments, and the sizes of its reply's pieces."""
        columns = len(output.schema.columns)
        widths = output.widths(params.length, output.schema.encoded)
        sizes = [count * width for width in widths]
        if (self._kind, params, options) == _UNIFORM:
            return ("uniform", (columns, count, seed)), sizes
        form = columns, output.weight_bytes, output.has_lengths
        order = _order(self._kind, params, options, count, form)
        return ("draw", (self.store.session.who, order, seed)), sizes

    def answer(self, params: SamplerParams, questions: Integers) -> Integers:
        session, words = self.store.session, answer_words(questions)
        answers, step = (
            np.empty((len(questions), words), np.int64),
            PIECE_BYTES // WORD // words + 1,
        )
        for start in range(0, len(questions), step):
            asked, found = questions[start : start + step], answers[start : start + step]
            arguments = session.who, self._kind, params, *asked.shape
            payload = packed.pack([core.address_of(asked)], [asked.nbytes])
            data = session.call("locate", *arguments, payload=payload)[1]
            packed.unpack(packed.given(data), [core.address_of(found)], [found.nbytes])
        return answers

    def list_episodes(self, params: SamplerParams, most: int) -> tuple[Integers, int, int]:
        session = self.store.session
        (count, ended), data = session.call("episodes", session.who, self._kind, params, most)
        listed = np.empty((min(most, count), LISTED_WORDS), np.int64)
        packed.unpack(packed.given(data), [core.address_of(listed)], [listed.nbytes])
        return listed, count, ended
