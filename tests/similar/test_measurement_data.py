"""The files that the measurement on Banking77 reads."""

import pytest

from fallback_ladder.loadtests.bench.client import BenchError
from fallback_ladder.loadtests.similar.data import read_data
from support.tools import shared


def test_every_intent_has_three_wordings_of_its_own():
    data = read_data(shared("questions/banking77_train.csv").parent, seed=0)
    assert (len(data.training), len(data.test), len(data.unrelated)) == (10_003, 3080, 100)
    assert data.wordings.keys() == {question.intent for question in data.test}
    assert len({text for wordings in data.wordings.values() for text in wordings}) == 77 * 3


def test_a_missing_or_foreign_file_is_named(tmp_path):
    with pytest.raises(BenchError, match=r"cannot read .*banking77_train\.csv"):
        read_data(tmp_path, seed=0)
    (tmp_path / "banking77_train.csv").write_text("text,category\nHello,greeting\n")
    with pytest.raises(BenchError, match="one of Banking77's intents"):
        read_data(tmp_path, seed=0)
