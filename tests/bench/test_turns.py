import os
import sys

import pytest

from ffncc.bench.host import time_passes
from ffncc.bench.turns import ContenderError, Timing, Worker, take_turns


class Scripted:
    def __init__(self, name, log, turns):
        self.name, self.log, self.turns = name, log, iter(turns)

    def turn(self, seconds):
        self.log.append(self.name)
        if isinstance(turn := next(self.turns), Exception):
            raise turn
        return turn


def test_turns_rotate_and_a_failure_costs_only_its_own_contender():
    log, failure = [], ContenderError("out of memory")
    scripts = {"a": [[3, 9], [1], [4, 2]], "b": [[1], failure], "c": [[5], [7], [6]]}
    results = take_turns({name: Scripted(name, log, turns) for name, turns in scripts.items()}, rounds=3)
    assert "".join(log) == "abc" + "bca" + "ca"
    assert results == {"a": Timing(3, 1, 5), "b": failure, "c": Timing(6, 5, 3)}


@pytest.mark.parametrize(("readings", "times"), [([0, 5, 7, 10, 99], [2, 3]), ([0, 25, 99], [25])])
def test_a_turns_waking_pass_counts_only_if_it_is_the_only_one(readings, times):
    assert time_passes(lambda: None, 10, iter(readings).__next__) == times


def test_a_worker_is_another_process_that_survives_errors_and_reports_its_death():
    with Worker(3, {"HELD": "avx2"}) as worker:
        assert worker.evaluate(os.getpid) != os.getpid()
        assert [worker.evaluate(os.getenv, name) for name in ("OMP_NUM_THREADS", "HELD")] == ["3", "avx2"]
        assert worker.evaluate(os.write, 1, b"a runtime's chatter\n") == 20
        with pytest.raises(ContenderError, match="ZeroDivisionError"):
            worker.evaluate(divmod, 1, 0)
        worker.load(list, "abca")
        assert worker.call("count", "a") == 2
        with pytest.raises(ContenderError, match=r"status 1\. last words"):
            worker.evaluate(sys.exit, "last words")
        assert not worker.alive
