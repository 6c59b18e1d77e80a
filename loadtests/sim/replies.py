"""The bodies, stream events and metrics that vLLM would send."""

from typing import Any

from fallback_ladder.loadtests.sim.answer import Piece
from fallback_ladder.loadtests.sim.engine import Engine
from fallback_ladder.loadtests.sim.protocol import Generation
from fallback_ladder.rungs import codec

VERSION = codec.dumps({"version": "0.35.0"})
PROBE_FAILED = codec.dumps({"status": "not_ready", "reason": "probe_failed", "message": "Server shutting down"})


class Reply:
    """The answer to one request, whole or as server-sent events."""

    def __init__(self, generation: Generation, *, request_id: str, model: str, created: int) -> None:
        self._generation = generation
        kind = "chat.completion.chunk" if generation.stream else "chat.completion"
        self.id = f"{'chatcmpl' if generation.chat else 'cmpl'}-{request_id}"
        self._envelope = {
            "id": self.id,
            "object": kind if generation.chat else "text_completion",
            "created": created,
            "model": model,
        }

    def whole(self, cached_tokens: int) -> bytes:
        generation = self._generation
        said = self._message(0, generation.output_tokens)
        message = {"role": "assistant", "content": None} | said
        content = {"message": message} if generation.chat else {"text": said["content"]}
        choices = [_choice(index, content, generation.finish_reason) for index in range(generation.choices)]
        usage = self._usage(generation.output_tokens * generation.choices, cached_tokens)
        return codec.dumps({**self._envelope, "choices": choices, "usage": usage})

    def opening(self) -> bytes:
        return self._events({"delta": {"role": "assistant", "content": ""}}, None, 0) if self._generation.chat else b""

    def tokens(self, start: int, stop: int) -> bytes:
        """Tokens share an event only when it carries their count; otherwise a reader can count events."""
        if self._generation.continuous_usage or stop - start <= 1:
            return self._piece(start, stop)
        return b"".join(self._piece(at, at + 1) for at in range(start, stop))

    def closing(self, cached_tokens: int) -> bytes:
        generation = self._generation
        usage = self._usage(generation.output_tokens * generation.choices, cached_tokens)
        last = _event({**self._envelope, "choices": [], "usage": usage}) if generation.include_usage else b""
        return last + b"data: [DONE]\n\n"

    def _piece(self, start: int, stop: int) -> bytes:
        generation = self._generation
        said = self._message(start, stop)
        content = {"delta": said} if generation.chat else {"text": said["content"]}
        return self._events(content, generation.finish_reason if stop == generation.output_tokens else None, stop)

    def _message(self, start: int, stop: int) -> dict[str, Any]:
        """The fields of a message, or of a delta, that hold these tokens."""
        fields: dict[str, Any] = {}
        for piece in self._generation.pieces(start, stop):
            if piece.part == "call":
                fields.setdefault("tool_calls", []).append(self._call(piece))
            else:
                fields[piece.part] = piece.text
        return fields or {"content": ""}

    def _call(self, piece: Piece) -> dict[str, Any]:
        function = {"arguments": piece.text}
        call = {"function": function} | ({"index": piece.call} if self._generation.stream else {})
        if not piece.is_first:
            return call
        # As on vLLM, the same call has another id when it is written again.
        function["name"] = self._generation.answer.calls[piece.call]
        return {"id": f"{self.id}-tool-{piece.call}", "type": "function", **call}

    def _events(self, content: dict[str, Any], finish_reason: str | None, generated: int) -> bytes:
        usage = {"usage": self._usage(generated)} if self._generation.continuous_usage else {}
        return b"".join(
            _event({**self._envelope, "choices": [_choice(index, content, finish_reason)], **usage})
            for index in range(self._generation.choices)
        )

    def _usage(self, generated: int, cached_tokens: int = 0) -> dict[str, Any]:
        prompt = self._generation.prompt_tokens
        details = {"prompt_tokens_details": {"cached_tokens": cached_tokens}} if cached_tokens else {}
        return {"prompt_tokens": prompt, "total_tokens": prompt + generated, "completion_tokens": generated, **details}


def _choice(index: int, content: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}


def _event(payload: dict[str, Any]) -> bytes:
    return b"data: " + codec.dumps(payload) + b"\n\n"


def model_list(model: str, context_tokens: int, created: int) -> bytes:
    card = {"id": model, "object": "model", "created": created, "owned_by": "vllm", "max_model_len": context_tokens}
    return codec.dumps({"object": "list", "data": [{**card, "root": "simulated", "parent": None}]})


def probe_timeout(seconds: float) -> bytes:
    message = f"Health check timed out after {seconds:g}s (engine ranks: [0])"
    details = {"message": message, "engine_ranks": [0], "timeout_s": seconds}
    return codec.dumps({"status": "not_ready", "reason": "probe_timeout", **details})


def metrics(engine: Engine[Any], model: str) -> str:
    label = model.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    series = (
        ("num_requests_running", "gauge", "requests that hold a slot", engine.running),
        ("num_requests_waiting", "gauge", "requests in the queue", engine.waiting),
        ("kv_cache_usage_perc", "gauge", "share of the KV cache in use, 0 to 1", engine.kv_usage),
        ("prompt_tokens_total", "counter", "prompt tokens read", engine.prompt_tokens_total),
        ("generation_tokens_total", "counter", "tokens generated", engine.generation_tokens_total),
    )
    settings = f'enable_prefix_caching="True",engine="0",kv_cache_size_tokens="{engine.profile.kv_tokens}"'
    cache = f"# TYPE vllm:cache_config_info gauge\nvllm:cache_config_info{{{settings}}} 1.0\n"
    return cache + "".join(
        f"# HELP vllm:{name} Simulated: {meaning}.\n# TYPE vllm:{name} {kind}\n"
        f'vllm:{name}{{engine="0",model_name="{label}"}} {float(value)}\n'
        for name, kind, meaning, value in series
    )
