"""Embeddings and rerank. A vector, or a list of scores, is the bytes of one word of the right answer.

So they are read back into words, and judged as text is.
"""

import base64
import struct

from fallback_ladder.loadtests.chaos.answers import WIDTH, word_of
from fallback_ladder.loadtests.chaos.apis import Api, Json, Said, require

INPUTS = 3


def _said(answer: Json, vectors: list[list[float]]) -> Said:
    said = Said(model=answer["model"], label=answer["ladder"], usage=(answer["usage"]["total_tokens"], len(vectors)))
    said.choice().add("text", "".join(map(word_of, vectors)))
    said.choice().finish = "stop"
    return said


def _read_floats(answer: Json) -> Said:
    return _said(answer, [item["embedding"] for item in answer["data"]])


def _read_base64(answer: Json) -> Said:
    packed = [base64.b64decode(item["embedding"]) for item in answer["data"]]
    require(all(len(each) == 4 * WIDTH for each in packed), "a vector of another width")
    return _said(answer, [list(struct.unpack(f"<{WIDTH}f", each)) for each in packed])


def _read_scores(answer: Json) -> Said:
    scores = {result["index"]: result["relevance_score"] for result in answer["results"]}
    require(list(scores.values()) == sorted(scores.values(), reverse=True), "the best document is not first")
    return _said(answer, [[scores[index] for index in range(WIDTH)]])


def _inputs(prompt: str, stream: bool) -> Json:
    return {"input": [prompt] * INPUTS}


EMBEDDINGS = Api("/v1/embeddings", _inputs, _read_floats, None)
BASE64_EMBEDDINGS = Api("/v1/embeddings", _inputs, _read_base64, None)
RERANK = Api("/v1/rerank", lambda prompt, stream: {"query": prompt, "documents": ["text"] * WIDTH}, _read_scores, None)
