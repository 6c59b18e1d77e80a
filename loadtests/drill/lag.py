"""Whether this machine kept up. A drill that ran late measures the machine, not the ladder."""

from dataclasses import dataclass

NOTICEABLE_SECONDS = 0.1
LONGEST_STALL_SECONDS = 1.0
MOST_LOST_SHARE = 0.05
GIVE_UP_SECONDS = 10.0


@dataclass
class Lag:
    """The delays of one process, sampled one after another."""

    who: str
    worst: float = 0.0
    lost: float = 0.0

    def note(self, delay: float) -> None:
        self.worst = max(self.worst, delay)
        if delay > NOTICEABLE_SECONDS:
            self.lost += delay

    def problem(self, seconds: float) -> str | None:
        if self.worst <= LONGEST_STALL_SECONDS and self.lost <= max(MOST_LOST_SHARE * seconds, LONGEST_STALL_SECONDS):
            return None
        return f"{self.who} fell behind by up to {self.worst:.1f} s, and for {self.lost:.1f} of {seconds:.0f} s."
