"""The nearest stored questions to a new one."""

import numpy as np
from numpy.typing import NDArray

from fallback_ladder.rungs.similar.record import Record, cosines

_SHORTLIST = 256


class Neighbours:
    """A search compares one bit for each dimension, its sign, and then the whole vectors of a shortlist.

    The bits of 100,000 questions take 5 MB, so a search reads little memory and needs no index to be kept up.
    """

    def __init__(self) -> None:
        self.records: list[Record] = []
        self._places: dict[bytes, int] = {}
        self._signs: NDArray[np.uint64] | None = None  # a column for each record; made once a shortlist is needed

    def add(self, record: Record) -> None:
        place = self._places[record.marks.wording] = len(self.records)
        self.records.append(record)
        if self._signs is not None:
            if place == self._signs.shape[1]:
                self._signs = np.hstack([self._signs, self._signs])
            self._signs[:, place] = _signs_of([record.vector])[:, 0]
        elif place == _SHORTLIST:
            self._signs = _signs_of([record.vector for record in self.records])

    def remove(self, record: Record) -> None:
        place, last = self._places.pop(record.marks.wording), self.records.pop()
        if place < len(self.records):
            self.records[place], self._places[last.marks.wording] = last, place
            if self._signs is not None:
                self._signs[:, place] = self._signs[:, len(self.records)]

    def nearest(self, vector: bytes, count: int) -> list[tuple[Record, float]]:
        """Nearest first, each with its cosine similarity."""
        records = self.records
        if self._signs is not None and len(records) > _SHORTLIST:
            differing = np.zeros(len(records), np.int32)
            for row, word in zip(self._signs, _signs_of([vector])[:, 0], strict=True):
                differing += np.bitwise_count(row[: len(records)] ^ word)
            records = [records[place] for place in np.argpartition(differing, _SHORTLIST)[:_SHORTLIST].tolist()]
        similarities = cosines(vector, [record.vector for record in records])
        return [(records[place], float(similarities[place])) for place in np.argsort(-similarities)[:count].tolist()]


def _signs_of(vectors: list[bytes]) -> NDArray[np.uint64]:
    bits = np.packbits(np.frombuffer(b"".join(vectors), np.int8).reshape(len(vectors), -1) > 0, axis=1)
    words = np.zeros((len(vectors), -(-bits.shape[1] // 8)), np.uint64)
    words.view(np.uint8)[:, : bits.shape[1]] = bits
    return np.ascontiguousarray(words.T)
