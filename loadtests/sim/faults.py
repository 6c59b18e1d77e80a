"""What can go wrong with a simulated server, as pure steps that live drills and replays both follow."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import count
from typing import Literal, NamedTuple, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from fallback_ladder.loadtests.sim.engine import Engine, Job

T = TypeVar("T")

FaultKind = Literal["vanish", "hang", "drain", "terminate", "flap", "slow", "lose_slots", "return", "return_cold"]

COLD_SECONDS = 10.0
_WARMING_STEPS = 4
OPTIONS = {
    "seconds": ("vanish", "hang", "drain", "terminate", "flap", "slow", "lose_slots", "return_cold"),
    "factor": ("slow", "return_cold"),
    "keep": ("lose_slots",),
    "up_seconds": ("flap",),
    "down_seconds": ("flap",),
}


class Fault(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    fault: FaultKind
    seconds: float | None = Field(default=None, gt=0)
    """How long until the server is well again. Unset: until `return`, or 10 s for `return_cold`."""
    factor: float = Field(default=4, ge=1, le=1000)
    """How many times slower the server gets."""
    keep: float = Field(default=0.5, gt=0, le=1)
    """The share of its slots that it keeps."""
    up_seconds: float = Field(default=10, ge=0.1)
    down_seconds: float = Field(default=10, ge=0.1)

    @model_validator(mode="after")
    def _options_fit_the_fault(self) -> Self:
        for option, kinds in OPTIONS.items():
            if option in self.model_fields_set and self.fault not in kinds:
                raise ValueError(f"`{option}` does not apply to {self.fault}; it is for {', '.join(kinds)}")
        return self


class State(StrEnum):
    UP = "up"
    GONE = "gone"
    """Refuses connections."""
    HUNG = "hung"
    """Accepts requests and passes /health, and generates nothing."""
    DRAINING = "draining"
    """Finishes what it has and passes /health. New requests get 500. So vLLM takes SIGTERM with --shutdown-timeout."""
    TERMINATED = "terminated"
    """Refuses connections, and leaves open requests silent. So vLLM takes SIGTERM by default."""


@dataclass(frozen=True, slots=True)
class Condition:
    state: State = State.UP
    speed: float = 1.0
    slot_share: float = 1.0

    @property
    def is_listening(self) -> bool:
        return self.state not in (State.GONE, State.TERMINATED)

    @property
    def is_frozen(self) -> bool:
        """It holds its requests and generates nothing."""
        return self.state in (State.HUNG, State.TERMINATED)

    def slots(self, of: int) -> int:
        return max(1, round(of * self.slot_share))


HEALTHY = Condition()


class Step(NamedTuple):
    after: float
    """Seconds from the start of the fault."""
    condition: Condition
    label: str


def steps(fault: Fault, before: Condition = HEALTHY) -> Iterator[Step]:
    """The conditions that a fault takes a server through. Endless for a flap with no `seconds`."""
    seconds = fault.seconds
    match fault.fault:
        case "vanish":
            yield Step(0, Condition(State.GONE), "vanish")
        case "hang" | "drain" | "terminate":
            state = {"hang": State.HUNG, "drain": State.DRAINING, "terminate": State.TERMINATED}[fault.fault]
            yield Step(0, replace(before, state=state) if before.is_listening else before, fault.fault)
        case "slow":
            yield Step(0, replace(before, speed=1 / fault.factor), f"slow x{fault.factor:g}")
        case "lose_slots":
            yield Step(0, replace(before, slot_share=fault.keep), f"keep {fault.keep:.0%} of slots")
        case "return":
            yield Step(0, HEALTHY, "return")
        case "flap":
            yield from _flaps(fault)
        case "return_cold":
            yield from _warming(fault.factor, seconds or COLD_SECONDS)
            return
    if seconds is not None:
        yield Step(seconds, HEALTHY, "return")


def _flaps(fault: Fault) -> Iterator[Step]:
    for turn in count():
        at = turn * (fault.down_seconds + fault.up_seconds)
        for step in (Step(at, Condition(State.GONE), "vanish"), Step(at + fault.down_seconds, HEALTHY, "return")):
            if fault.seconds is not None and step.after >= fault.seconds:
                return
            yield step


def _warming(factor: float, seconds: float) -> Iterator[Step]:
    for done in range(_WARMING_STEPS):
        share = done / _WARMING_STEPS
        yield Step(seconds * share, Condition(speed=factor ** (share - 1)), "warming" if done else "return cold")
    yield Step(seconds, HEALTHY, "warm")


def ends_process(before: Condition, after: Condition) -> bool:
    """A terminated server comes back as a new process, without the old one's requests."""
    return after.state is State.GONE or (before.state is State.TERMINATED and after.is_listening)


def set_condition(condition: Condition, engine: Engine[T], now: float, before: Condition = HEALTHY) -> list[Job[T]]:
    """Put an engine in a condition. Returns the jobs that this kills."""
    killed = engine.clear(now) if ends_process(before, condition) else []
    speed = 0.0 if condition.is_frozen else condition.speed
    engine.tune(now, speed=speed, slots=condition.slots(engine.profile.slots))
    return killed
