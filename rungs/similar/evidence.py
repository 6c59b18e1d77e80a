"""The running measurement of one context, and the rule that it supports. Nothing here does I/O or reads a clock.

Each new question that a live rung answers is a trial: the rung works out what it would have answered, and compares.
A trial keeps distances and no verdict, since what counts as "the same answer" is itself learned from the trials.

1. Two answers agree if they are about as close as the answers to near-identical questions usually are.
2. A candidate's score sums the similarity of the nearest questions whose answers agree with its own.
3. The rung answers from the lowest score at which the trials bound the share of disagreements within `max_wrong`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

NEIGHBOURS = 7
WINDOW = 7000  # the latest trials, which are all that count
LEAST_SIMILARITY = 0.7  # of the candidate's question. It turns away questions unlike anything in the history
CONTRADICTION = 2.0  # the distance between answers that state different facts: the most that two vectors can have
_NEAR_IDENTICAL = 0.85
_LEAST_PAIRS = 20
_WORDING_QUANTILE, _WORDING_MARGIN = 0.75, 1.5
_MOST_OF_CHANCE, _MOST_TOLERANCE = 0.66, 0.5
_DISCOUNT = 0.35  # how much less a neighbour counts when its answer only just agrees
_BY_RANK = 0.85 ** np.arange(NEIGHBOURS)  # each neighbour counts for less than the one before
_CONFIDENCE = 1.2816  # standard deviations, for 90% on one side

# A distance is 1 minus the cosine of two answers' vectors, and 0 only for equal texts.
TRIAL = np.dtype(
    [
        ("similarity", "<f2"),  # of the candidate's question to the new one; 0 if the guards left no candidate
        ("similarities", "<f2", NEIGHBOURS),  # of the nearest questions to the new one
        ("distances", "<f2", NEIGHBOURS),  # from their answers to the candidate's
        ("error", "<f2"),  # from the live answer to the candidate's
        ("chance", "<f2"),  # from the live answer to an arbitrary earlier one
    ]
)


def trial_of(
    similarity: float, similarities: Sequence[float], distances: Sequence[float], error: float = 0, chance: float = 0
) -> bytes:
    padding = [0.0] * (NEIGHBOURS - len(similarities))
    return bytes(np.array((similarity, [*similarities, *padding], [*distances, *padding], error, chance), TRIAL).data)


@dataclass(frozen=True, slots=True)
class Rule:
    tolerance: float = 0.0  # answers this close agree
    least_score: float = np.inf
    trials: int = 0
    answerable: int = 0  # trials with at least that score
    disagreed: int = 0  # of those

    def accepts(self, trial: bytes) -> bool:
        return bool(_scores(np.frombuffer(trial, TRIAL), self.tolerance)[0] >= self.least_score)


def fit(trials: Sequence[bytes], max_wrong: float) -> Rule:
    if _upper_bound(np.zeros(1), np.array([max(len(trials), 1)]))[0] > max_wrong:
        return Rule(trials=len(trials))  # too few, even if all agreed
    table = np.frombuffer(b"".join(trials), TRIAL)
    tolerance = _tolerance(table)
    scores = _scores(table, tolerance)
    best_first, is_wrong = np.argsort(-scores), table["error"].astype(float) > tolerance
    scores, disagreed = scores[best_first], np.cumsum(is_wrong[best_first].astype(int))
    is_last_of_its_score = scores > np.append(scores[1:], 0)
    is_within = _upper_bound(disagreed, np.arange(1, len(scores) + 1)) <= max_wrong
    if not len(places := np.flatnonzero(is_last_of_its_score & is_within)):
        return Rule(tolerance, trials=len(trials))
    last = int(places[-1])
    return Rule(tolerance, float(scores[last]), len(trials), last + 1, int(disagreed[last]))


def _tolerance(table: NDArray[np.void]) -> float:
    """A fixed distance would not do: a shared greeting or template brings all answers close, right or wrong.

    So it follows how far wording varies, which is not at all for canned answers, and it stays well below the distance
    between answers that have nothing to do with each other.
    """
    wording = table["error"][table["similarity"] >= _NEAR_IDENTICAL].astype(float)
    wording, chance = wording[wording < CONTRADICTION], table["chance"][table["chance"] > 0].astype(float)
    if len(wording) < _LEAST_PAIRS or not len(chance):
        return 0.0
    usual = _WORDING_MARGIN * np.quantile(wording, _WORDING_QUANTILE)
    return float(min(usual, _MOST_OF_CHANCE * np.median(chance), _MOST_TOLERANCE))


def _scores(table: NDArray[np.void], tolerance: float) -> NDArray[np.float64]:
    distances = table["distances"].astype(float)
    weights = (distances <= tolerance) * (1 - _DISCOUNT * distances / (tolerance or 1))
    votes = np.maximum(table["similarities"].astype(float), 0) * weights * _BY_RANK
    return np.where(table["similarity"] >= LEAST_SIMILARITY, votes.sum(axis=1), 0)


def _upper_bound(wrong: NDArray[np.number], count: NDArray[np.number]) -> NDArray[np.float64]:
    """Wilson's bound on a share, of which `wrong` in `count` were seen."""
    share, weight = wrong / count, _CONFIDENCE**2 / count
    spread = np.sqrt(weight * share * (1 - share) + weight**2 / 4)
    return np.asarray((share + weight / 2 + spread) / (1 + weight), float)
