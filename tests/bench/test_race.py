import os
import sys
from pathlib import Path

import pytest

import ffncc
from ffncc.bench.race import Contender, WarmContender, race_cell
from ffncc.bench.results import Verdict
from ffncc.bench.worker import Worker
from ffncc.bench.worker_main import time_passes


def scripted_race(log, **scripts):
    """A script has each turn's times, or what it raises."""

    def enter(contender):
        name, turns = contender.name, iter(scripts[contender.name])

        def turn():
            log.append(name)
            if isinstance(times := next(turns), Exception):
                raise times
            return times

        return WarmContender(turn, lambda: log.append(name.upper()) or Verdict(0.5), {"version": "1"})

    contenders = [Contender(name, "", "subject" if name == "a" else "rival") for name in scripts]
    return race_cell("block", 8, contenders, enter, 3, lambda: log.append(" "))


def test_turns_rotate_judging_comes_last_and_a_failure_costs_only_its_own_contender():
    log = []
    cell = scripted_race(log, a=[[3, 9], [1], [4, 2]], b=[[1], MemoryError("no room")], c=[[5], [7], [6]])
    assert "".join(log) == "abc bca ac AC"
    assert cell.failures == {"b": "MemoryError: no room"}
    assert (cell.ratio(), cell.ratio(best=True)) == (6 / 3, 5 / 1)
    assert cell.ours.to_dict() == {
        "median_seconds": 3,
        "best_seconds": 1,
        "passes": 5,
        "round_seconds": [6, 1, 3],
        "error": 0.5,
        "ok": None,
        "version": "1",
    }


def test_the_subjects_failure_ends_the_race_and_keeps_its_kind():
    with pytest.raises(ffncc.AccuracyError, match="block at 8 tokens: is wrong"):
        scripted_race([], a=[[1], ffncc.AccuracyError("is wrong")], b=[[1]] * 3)


@pytest.mark.parametrize(("readings", "times"), [([0, 5, 7, 10, 99], [2, 3]), ([0, 25, 99], [25])])
def test_a_turns_waking_pass_counts_only_if_it_is_the_only_one(readings, times):
    assert time_passes(lambda: None, 10, iter(readings).__next__) == times


def test_a_worker_is_another_process_that_survives_errors_and_reports_its_death():
    with Worker(3, {"HELD": "avx2"}) as worker:
        assert worker.evaluate(os.getpid) != os.getpid()
        assert [worker.evaluate(os.getenv, name) for name in ("OMP_NUM_THREADS", "HELD")] == ["3", "avx2"]
        assert worker.evaluate(os.write, 1, b"a runtime's chatter\n") == 20
        with pytest.raises(ffncc.Error, match="ZeroDivisionError"):
            worker.evaluate(divmod, 1, 0)
        with pytest.raises(ffncc.Error, match=r"status 1\. last words"):
            worker.evaluate(sys.exit, "last words")


def test_a_worker_and_its_fresh_cache_end_together():
    with Worker(1, fresh_cache=True) as worker:
        process, cache = worker.evaluate(os.getpid), worker.evaluate(os.getenv, "FFNCC_CACHE_DIR")
        assert cache != os.environ["FFNCC_CACHE_DIR"] and Path(cache).is_dir()
    assert not Path(cache).exists() and not Path(f"/proc/{process}").exists()
