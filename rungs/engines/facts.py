"""What a model server says about itself. None always means unknown, never zero."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Traits:
    """How a kind of server behaves, as far as placing a request depends on it."""

    continues: bool = False  # carries on from a partial answer rather than starting again
    truncates: bool = False  # cuts an overlong prompt silently instead of refusing it
    one_choice: bool = False  # ignores `n`
    listens_while_draining: bool = False  # so once its port is closed, its open answers will never finish
    blind_cap: int = 128  # whole requests in flight when the server reports no queue
    slowest_prefill: float = 2000  # prompt tokens a second that a healthy server can be held to


@dataclass(frozen=True, slots=True)
class Description:
    engine: str
    model: str
    traits: Traits = Traits()
    context_tokens: int | None = None
    slots: int | None = None
    simulated: bool = False
    is_guess: bool = False  # the context is only assumed, so it is worth asking again soon


@dataclass(frozen=True, slots=True)
class Load:
    running: int | None = None
    waiting: int | None = None
    kv_usage: float | None = None  # 0 to 1
    progress: float | None = None  # a counter that advances while the engine works
    prefill_speed: float | None = None  # tokens a second, for one request
    decode_speed: float | None = None
