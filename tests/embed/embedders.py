"""A scripted server for embeddings and reranking, and a client's calls to it."""

import base64
import random
import struct

from aiohttp import web

from support.backend import Backend

CANARY_WORD = "station"


class Embedder(Backend):
    """Servers with one `seed` are one model. `change` may edit an answer, and the gates hold one back."""

    def __init__(self, seed=0, width=64, norm=1.0, reads=None, encoding=None, **options):
        super().__init__(**options)
        self.seed, self.width, self.norm, self.reads, self.encoding = seed, width, norm, reads, encoding
        self.change = self.gate = self.canary_gate = None

    def vector(self, text):
        dice = random.Random(f"{self.seed} {text[: self.reads]}")
        numbers = [dice.gauss() for _ in range(self.width)]
        scale = self.norm / sum(number**2 for number in numbers) ** 0.5
        return [number * scale for number in numbers]

    async def _handle(self, request):
        if request.method == "GET":
            return await super()._handle(request)
        body = await request.json()
        is_canary = CANARY_WORD in str(body)
        if is_canary:
            self.canaries += 1
        else:
            self.calls.append(body)
        if gate := self.canary_gate if is_canary else self.gate:
            await gate.wait()
        if request.path == "/v1/rerank":
            scores = [{"index": index, "relevance_score": len(text)} for index, text in enumerate(body["documents"])]
            answer = {"results": scores}
        else:
            texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
            if self.context and max(map(len, texts)) > 4 * self.context:
                return web.json_response({"error": {"message": "maximum context length"}}, status=400)
            data = [
                {"object": "embedding", "index": n, "embedding": self._encode(t, body)} for n, t in enumerate(texts)
            ]
            answer = {"object": "list", "data": data}
        answer |= {"model": self.model, "usage": {"prompt_tokens": 3, "total_tokens": 3}}
        if self.change and not is_canary:
            self.change(answer)
        return web.json_response(answer)

    def _encode(self, text, body):
        if (self.encoding or body.get("encoding_format")) != "base64":
            return self.vector(text)
        return base64.b64encode(struct.pack(f"<{self.width}f", *self.vector(text))).decode()


async def post(router, route="embeddings", headers=None, **body):
    """The status, the body and the headers."""
    body = {"model": router.ladder} | body
    async with router.http.post(f"/v1/{route}", json=body, headers=headers) as response:
        return response.status, await response.json(), response.headers


async def who_answers(router, text="cat"):
    """The rung's name, or the status if none does."""
    status, _, headers = await post(router, input=text)
    return headers["x-ladder-rung"] if status == 200 else status
