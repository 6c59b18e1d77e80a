"""Run an embedding or reranking model in this process. Importing this loads numpy and llama.cpp."""

import secrets
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, Truncation

from .cores import usable_cores
from .header import read_header
from .recipe import Recipe
from .server import cpu_params, load
from .spec import ModelError, ModelSpec

Text = str | tuple[str, str]
"""A text to embed, or a query and a document to score."""
Input = list[int] | str
"""Token ids; or the text itself, for a GGUF file from elsewhere, which llama.cpp tokenizes."""

_SEQUENCES = 16  # how many short texts share one pass through the model


class TooLong(ModelError):
    """A text has more tokens than the model reads."""


class Encoder:
    """Safe to use from any thread. Its calls block, and release the GIL while the model works.

    llama.cpp runs the layers only. Its own tokenizer splits Korean, Tamil, very long words and some spaces differently
    from the original's, which would put those texts elsewhere in an index.
    """

    def __init__(self, spec: ModelSpec, path: Path, threads: int | None = None) -> None:
        """`path` is what `prepare(spec)` gave."""
        header = read_header(path)
        if header.task == "generate":
            raise ModelError(f"{spec.model} generates text. Name an embedding model.")
        self.task = header.task
        self.context_tokens = spec.context_within(header.context_tokens)
        try:
            self._recipe = msgspec.json.decode(header.recipe, type=Recipe) if header.recipe else None
        except msgspec.DecodeError:
            raise ModelError(f"{path} is damaged, or was made by a later version. Prepare the model again.") from None
        self._tokenizer = Tokenizer.from_str(self._recipe.tokenizer).compile() if self._recipe else None
        self._head = head = self._recipe and self._recipe.head
        self._dense = np.array(head.dense if head else [], np.float32)

        # llama.cpp always listens. Nobody is told this port or key, and calls go to it directly.
        params = cpu_params("127.0.0.1", 0, secrets.token_urlsafe(24), threads or usable_cores())
        params.model.path = str(path)
        params.embedding = params.kv_unified = True
        params.n_parallel = _SEQUENCES if self._recipe else 1
        # A text must fit in one batch, and llama.cpp aborts if a batch cannot hold a token of each sequence.
        params.n_ctx = params.n_batch = params.n_ubatch = max(self.context_tokens, params.n_parallel)
        params.cache_ram_mib = 0
        params.n_threads_http = 1
        self._server = load(params)

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """One row for each text. As in sentence-transformers, what the model has no room for is left off."""
        return self.run(self.tokenize(texts, keep=self.context_tokens))[0]

    def tokenize(self, texts: Sequence[Text], keep: int | None = None) -> list[Input]:
        """Raises TooLong, unless `keep` says how many of each text's tokens to keep."""
        if not (self._recipe and self._tokenizer):
            return [str(text) for text in texts]
        encodings = self._tokenizer.encode_batch(texts, truncation=Truncation(keep) if keep else None)
        for index, encoding in enumerate(encodings):
            if len(encoding) > self.context_tokens:
                raise self._too_long(f"input {index} has {len(encoding)} tokens")
        if offset := self._recipe.second_text_offset:
            return [(np.array(each.ids) + np.array(each.type_ids) * offset).tolist() for each in encodings]
        return [encoding.ids for encoding in encodings]

    def run(self, inputs: Sequence[Input]) -> tuple[NDArray[np.float32], int]:
        """A vector or a score for each input, and the number of tokens read."""
        if not inputs:
            return np.zeros((0, 0), np.float32), 0
        normalize = self._recipe is None or self._recipe.normalize
        reply = self._server.handle_embeddings({"input": list(inputs), "embd_normalize": 2 if normalize else -1})
        if "data" not in reply:
            message = str(reply.get("error", reply).get("message"))
            if "too large" in message or "context size" in message:
                raise self._too_long("an input has more")
            raise ModelError(f"The model failed: {message}")
        rows = np.array([item["embedding"] for item in reply["data"]], np.float32)
        if head := self._head:
            scores = np.tanh(rows @ self._dense.T + head.dense_bias) @ head.output + head.output_bias
            rows = np.asarray((1 + np.tanh(scores / 2)) / 2 if head.sigmoid else scores, np.float32)
        return rows, int(reply["usage"]["prompt_tokens"])

    def _too_long(self, found: str) -> TooLong:
        return TooLong(f"This model's maximum context length is {self.context_tokens} tokens. However, {found}.")
