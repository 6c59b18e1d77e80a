"""Serve an Encoder on /v1/embeddings or /v1/rerank. It describes itself as llama.cpp's own server does."""

import asyncio
import base64
import hmac
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np
from aiohttp import web
from aiohttp.typedefs import Handler
from numpy.typing import NDArray

from .encoder import Encoder, Input, Text, TooLong
from .ports import check_port
from .source import locate
from .spec import ModelError, ModelSpec

_LARGEST_BODY = 64 * 2**20
_TURN_TOKENS = 256  # a large batch makes way for other requests after this much work
_SHORTEST_CUT = 4  # room for a pair's three special tokens


class _Ask(msgspec.Struct, kw_only=True):
    truncate_prompt_tokens: Annotated[int, msgspec.Meta(ge=-1)] | None = None  # as in vLLM; -1 is the model's limit
    # vLLM gives other numbers when these are changed, so ignoring them would mix two kinds of vector in an index.
    normalize: bool | None = None
    use_activation: bool | None = None
    add_special_tokens: bool | None = None
    truncation_side: Literal["right"] | None = None

    def __post_init__(self) -> None:
        for name in ("normalize", "use_activation", "add_special_tokens"):
            if getattr(self, name) is False:
                raise ValueError(f"The CPU model cannot turn off `{name}`.")


class _Embed(_Ask):
    input: str | Annotated[list[str], msgspec.Meta(min_length=1)]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None


class _Rerank(_Ask):
    query: str
    documents: Annotated[list[str], msgspec.Meta(min_length=1)]
    top_n: Annotated[int, msgspec.Meta(ge=0)] | None = None
    return_documents: bool | None = None


class _Refused(Exception):
    pass


def start_server(spec: ModelSpec, path: Path, host: str, port: int, api_key: str | None) -> object:
    """Return once the model is loaded. The server runs until the process ends."""
    check_port(host, port)
    service = _Service(Encoder(spec, path), locate(spec.model).name, spec.slots, api_key)
    loop = asyncio.new_event_loop()
    runner = web.AppRunner(service.app(), access_log=None, handler_cancellation=True)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, host, port).start())
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return runner


class _Service:
    def __init__(self, encoder: Encoder, name: str, slots: int, api_key: str | None) -> None:
        self._encoder, self._name, self._slots, self._api_key = encoder, name, slots, api_key
        self._route = "/v1/embeddings" if encoder.task == "embed" else "/v1/rerank"
        self._worker = ThreadPoolExecutor(1)  # the model already uses every core
        self._tokens, self._seconds = 0, 0.0

    def app(self) -> web.Application:
        model = {"id": self._name, "object": "model", "created": 0, "owned_by": "llamacpp"}
        pages = {
            "/health": {"status": "ok"},
            "/props": {"total_slots": self._slots},
            "/v1/models": {"object": "list", "data": [model | {"meta": {"n_ctx": self._encoder.context_tokens}}]},
        }

        async def page(request: web.Request) -> web.Response:
            return _json(pages[request.path])

        @web.middleware
        async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
            return await self._guard(request, handler)

        app = web.Application(middlewares=[guard], client_max_size=_LARGEST_BODY)
        app.add_routes([web.get(path, page) for path in pages] + [web.get("/metrics", self._metrics)])
        app.add_routes([web.post(self._route, self._embed if self._encoder.task == "embed" else self._rerank)])
        return app

    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get("authorization", "").encode(errors="replace")
        is_open = not self._api_key or request.path == "/health"
        if not (is_open or hmac.compare_digest(given, f"Bearer {self._api_key}".encode())):
            return _error(401, "Invalid API key.")
        try:
            return await handler(request)
        except TooLong as error:
            return _error(400, f"{error} Shorten it, or set truncate_prompt_tokens.", "context_length_exceeded")
        except (_Refused, msgspec.DecodeError, UnicodeDecodeError) as error:
            return _error(400, str(error))
        except ModelError as error:
            return _error(500, str(error))
        except web.HTTPNotFound:
            return _error(404, f"The task of {self._name} is {self._encoder.task}, so it answers only {self._route}.")
        except web.HTTPError as error:
            return _error(error.status, error.reason)

    async def _metrics(self, _: web.Request) -> web.Response:
        """From these a router learns the model's speed, and that it is alive during a large batch."""
        values = {"prompt_tokens": self._tokens, "prompt_seconds": self._seconds, "n_decode": self._tokens}
        return web.Response(text="".join(f"llamacpp:{name}_total {value}\n" for name, value in values.items()))

    async def _embed(self, request: web.Request) -> web.Response:
        ask = msgspec.json.decode(await request.read(), type=_Embed)
        vectors, usage = await self._run([ask.input] if isinstance(ask.input, str) else ask.input, ask)
        if ask.dimensions not in (None, width := vectors.shape[1]):
            raise _Refused(f"The vectors of {self._name} have {width} dimensions and cannot be changed.")
        as_text = ask.encoding_format == "base64"
        rows = [base64.b64encode(row.astype("<f4")).decode() for row in vectors] if as_text else vectors.tolist()
        data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
        return _json({"object": "list", "model": self._name, "data": data, "usage": usage})

    async def _rerank(self, request: web.Request) -> web.Response:
        ask = msgspec.json.decode(await request.read(), type=_Rerank)
        scores, usage = await self._run([(ask.query, document) for document in ask.documents], ask)
        results = [
            {"index": index, "relevance_score": float(scores[index])}
            | ({} if ask.return_documents is False else {"document": {"text": ask.documents[index]}})
            for index in np.argsort(-scores, kind="stable")[: ask.top_n or None].tolist()
        ]
        return _json({"model": self._name, "results": results, "usage": usage})

    async def _run(self, texts: Sequence[Text], ask: _Ask) -> tuple[NDArray[np.float32], dict[str, int]]:
        keep, limit = ask.truncate_prompt_tokens, self._encoder.context_tokens
        keep = limit if keep == -1 else keep
        if keep is not None and not _SHORTEST_CUT <= keep <= limit:
            raise _Refused(f"truncate_prompt_tokens must be -1, or from {_SHORTEST_CUT} to {limit}.")
        inputs, loop = await asyncio.to_thread(self._encoder.tokenize, texts, keep), asyncio.get_running_loop()
        parts = [await loop.run_in_executor(self._worker, self._run_timed, turn) for turn in _turns(inputs)]
        tokens = sum(count for _, count in parts)
        return np.concatenate([rows for rows, _ in parts]), {"prompt_tokens": tokens, "total_tokens": tokens}

    def _run_timed(self, inputs: list[Input]) -> tuple[NDArray[np.float32], int]:
        started = time.monotonic()
        rows, tokens = self._encoder.run(inputs)
        self._tokens, self._seconds = self._tokens + tokens, self._seconds + time.monotonic() - started
        return rows, tokens


def _turns(inputs: list[Input]) -> Iterator[list[Input]]:
    start = size = 0
    for end, each in enumerate(inputs, 1):
        size += len(each)
        if size >= _TURN_TOKENS or end == len(inputs):
            yield inputs[start:end]
            start, size = end, 0


def _json(body: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


def _error(status: int, message: str, code: str | None = None) -> web.Response:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return _json({"error": {"message": message, "type": kind, "code": code}}, status)
