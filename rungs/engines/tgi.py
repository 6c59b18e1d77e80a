from dataclasses import replace
from typing import Any

from fallback_ladder.rungs.codec import count, dig
from fallback_ladder.rungs.engines.facts import Description, Load, Traits
from fallback_ladder.rungs.engines.gauges import Gauges, total, whole
from fallback_ladder.rungs.engines.plain import SelfHosted
from fallback_ladder.rungs.transport.upstream import Caller

_RUNNING, _WAITING, _STEPS = "tgi_batch_current_size", "tgi_queue_size", "tgi_batch_inference_success"
_GAUGES = Gauges(_RUNNING, _WAITING, _STEPS)


class Tgi(SelfHosted):
    name = "tgi"
    traits = Traits(continues=True, one_choice=True)
    old_limit_name = True

    async def describe(self, caller: Caller, listed: Description, entry: Any) -> Description:
        info = (await caller.find("/info")).json()
        context, slots = count(dig(info, "max_total_tokens")), count(dig(info, "max_concurrent_requests"))
        return replace(listed, context_tokens=context, slots=slots)

    async def load(self, caller: Caller) -> Load:
        found = _GAUGES.read((await caller.find("/metrics")).body)
        return Load(whole(found[_RUNNING]), whole(found[_WAITING]), progress=total(found[_STEPS]))
