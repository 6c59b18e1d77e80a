"""What token prices have come to in the last hour, across replicas. `max_spend_per_hour` is checked against this."""

from collections import defaultdict

MINUTE, WINDOW_MINUTES = 60, 60

# By the servers' LADDER/RUNG, the minute of Unix time, and the replica that spent it.
Amounts = dict[tuple[str, int, str], float]


def pooled(known: Amounts, others: Amounts, now: float) -> Amounts:
    """An amount only grows, so the larger is the later, and hearing of one twice does no harm."""
    oldest = int(now // MINUTE) - WINDOW_MINUTES
    both = known | {key: amount for key, amount in others.items() if amount > known.get(key, 0)}
    return {key: amount for key, amount in both.items() if key[1] >= oldest}


class Spending:
    """One replica's knowledge of what all have spent.

    - A charge counts here at once, and on the other replicas when they next hear of it.
    - It counts for between 60 and 61 minutes, so no hour that starts anywhere is short of it.
    - Every replica passes on all that it knows, so nothing is forgotten while one of them lives.
    """

    def __init__(self) -> None:
        self.replica = ""
        self.amounts: Amounts = {}
        self._last_hour: dict[str, float] = defaultdict(float)
        self._minute = 0

    def last_hour(self, servers: str) -> float:
        return self._last_hour.get(servers, 0.0)

    def charge(self, servers: str, amount: float) -> None:
        key = (servers, self._minute, self.replica)
        self.amounts[key] = self.amounts.get(key, 0) + amount
        self._last_hour[servers] += amount

    def update(self, others: Amounts, now: float) -> None:
        """Learn what others have spent, and let time pass. `now` is Unix time, which replicas have in common."""
        self._minute, self.amounts = int(now // MINUTE), pooled(self.amounts, others, now)
        self._last_hour.clear()
        for (servers, _, _), amount in self.amounts.items():
            self._last_hour[servers] += amount
