from dataclasses import replace
from typing import Any

from fallback_ladder.rungs.codec import count, dig
from fallback_ladder.rungs.engines.facts import Description, Traits
from fallback_ladder.rungs.engines.plain import SelfHosted
from fallback_ladder.rungs.transport.upstream import Caller

_DEFAULT_CONTEXT = 4096


class Ollama(SelfHosted):
    name = "ollama"
    traits = Traits(truncates=True, one_choice=True, default_limit=4, slowest_prefill=100)
    checks_model_name = True
    old_limit_name = True
    health_path = "/api/version"

    async def describe(self, caller: Caller, listed: Description, entry: Any) -> Description:
        """Ollama states a model's context only while the model is loaded. Otherwise its last statement is used."""
        loaded = dig((await caller.find("/api/ps")).json(), "models")
        ours = [model for model in loaded if dig(model, "name") == dig(entry, "id")] if isinstance(loaded, list) else []
        stated = (count(dig(ours[0], "context_length")) if ours else None) or listed.context_tokens
        return replace(listed, context_tokens=stated or _DEFAULT_CONTEXT, is_guess=not stated)
