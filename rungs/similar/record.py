"""What is kept of one question, and its form in the store. It holds no text."""

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from fallback_ladder.rungs.similar.guards import Marks

FORMAT_VERSION = 1
KEY_PREFIX = b"similar:%d:" % FORMAT_VERSION  # records of another version are never read, and expire


class Record(Struct, frozen=True, array_like=True, gc=False):
    context: bytes  # a hash that is equal for requests that differ only in their question
    marks: Marks
    vector: bytes
    answer_key: bytes  # in the cache
    answer_digest: bytes
    answer_vector: bytes
    answer_facts: bytes
    answered_at: float  # Unix time
    trial: bytes  # see `evidence`

    @property
    def key(self) -> bytes:
        """In the store. An exact repeat has the same one, so it replaces the record."""
        return KEY_PREFIX + self.marks.wording


encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Record).decode


def packed(vector: NDArray[np.float32]) -> bytes:
    """One byte for each dimension. Only the direction is kept."""
    return bytes(np.round(vector * (127 / (np.abs(vector).max() or 1))).astype(np.int8).tobytes())


def cosines(vector: bytes, others: list[bytes]) -> NDArray[np.float32]:
    rows = np.frombuffer(b"".join([vector, *others]), np.int8).reshape(-1, len(vector)).astype(np.float32)
    lengths = np.sqrt(np.maximum(np.einsum("ij,ij->i", rows, rows), 1))
    return np.asarray(rows[1:] @ rows[0] / (lengths[1:] * lengths[0]), np.float32)
