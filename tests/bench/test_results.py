from xml.etree import ElementTree

import pytest

from ffncc.bench import chart, contenders
from ffncc.bench.contenders import lineup
from ffncc.bench.results import Cell, RaceResults, Timings, Verdict
from ffncc.bench.table import Table
from ffncc.compiler.roofline import Roofline, share_read
from ffncc.ir.record import to_record
from ffncc.runtime.targets import TARGETS
from ffncc.support.units import format_seconds
from tests.blocks import make_graph

HOSTILE = "<script>|[red]\x1b"


@pytest.fixture
def results():
    roles = {"ffncc": "subject", "a": "rival", "b": "rival", "shown": "shown"}

    def cell(tokens, failures, **times):
        entries = {
            name: Timings([[median], [median, best]], Verdict(1e-7, True), {"version": "1"})
            for name, (median, best) in times.items()
        }
        return Cell(HOSTILE, tokens, roles, entries, failures, Roofline(tokens * 2e6, 4e6, 2e11, 1e11, 8e9))

    cells = [
        cell(1, {}, ffncc=(1e-3, 1e-3), a=(8e-3, 3e-3), b=(9e-3, 2e-3), shown=(1e-6, 1e-6)),
        cell(1000, {"a": "it crashed"}, ffncc=(4e-2, 1e-2), b=(2e-2, 2e-2)),
    ]
    return RaceResults(cells, {"threads": 2})


def test_ratios_are_against_the_fastest_rival_of_each_cell(results):
    data = results.to_dict()
    assert [(cell["fastest_rival"], cell["ratio"]) for cell in data["cells"]] == [("a", 8), ("b", 0.5)]
    assert data["ratio"] == pytest.approx({"geometric_mean": 2, "minimum": 0.5, "cells": 2})
    assert data["best_ratio"] == pytest.approx({"geometric_mean": 2, "minimum": 2, "cells": 2})
    assert data["ratios"]["shown"] == pytest.approx({"geometric_mean": 1e-3, "minimum": 1e-3, "cells": 1})


def test_a_ratio_comes_with_how_far_its_rounds_disagree():
    def shown(ours, theirs):
        entries = {
            name: Timings([[time] for time in times], Verdict(0), {"version": "1"})
            for name, times in (("ffncc", ours), ("other", theirs))
        }
        cell = Cell("block", 1, {"ffncc": "subject", "other": "shown"}, entries, {})
        return RaceResults([cell], {}).tables()[1].rows[0][-1]

    assert shown([1, 3, 2, 4, 1], [2, 6, 4, 8, 2]) == "2.00"  # A drift that both share leaves no doubt.
    assert shown([1, 1], [1, 2]) == "1.50"
    assert shown([1] * 5, [1, 1.1, 0.9, 1, 5]) == "1.00 (0.90–5.00)"
    # Of 25 fair coins, 7 or fewer fall one way 4.3% of the time, and 8 or fewer 10.8%.
    assert shown([1] * 25, range(1, 26)) == "13.00 (8.00–18.00)"


def test_a_cell_is_a_share_of_whichever_limit_binds(results):
    shares = [(cell["bound"], cell["share_of_limit"]) for cell in results.to_dict()["cells"]]
    assert shares == [("memory", 0.5), ("arithmetic", 0.25)]


def test_best_passes_are_shares_of_both_the_fma_peak_and_the_bandwidth(results):
    shares = [(c["best_share_of_fma"], c["best_share_of_bandwidth"]) for c in results.to_dict()["cells"]]
    assert shares == [pytest.approx((0.02, 0.5)), pytest.approx((2, 0.05))]
    assert results.tables()[-2].rows[0][-3:-1] == ["2% of 100 GFLOP/s", "50% of 8.0 GB/s"]


def test_each_limit_is_the_best_of_its_readings():
    assert Roofline.highest([Roofline(1, 2, 30, 15, 9), Roofline(1, 2, 40, 20, 7)]) == Roofline(
        1, 2, 40, 20, 9
    )


def test_a_mixture_reads_only_the_experts_that_its_tokens_choose():
    record = to_record(make_graph("mixtral"))
    always, expert = 24 + 8 * 24, 3 * 24 * 40
    assert share_read(record, 1) == pytest.approx((always + 2 * expert) / (always + 8 * expert))
    assert share_read(record, 1000) == share_read(to_record(make_graph("bert")), 1) == 1


def test_a_failed_peer_is_named_in_the_table_with_its_reason(results):
    medians = results.tables()[-1]
    assert medians.rows[1][2:] == ["40.0 ms", "not run", "20.0 ms", "-", "0.50", "25% of arithmetic"]
    assert "a did not run: it crashed" in medians.notes


def test_a_blocks_name_stays_text_in_the_terminal_the_markdown_and_the_chart(results):
    assert "<script>|[red]\\x1b" in str(results.tables()[0])
    assert r"| \<script>\|\[red\]\\x1b |" in results.tables()[0].markdown()
    assert "<script>|[red]\\x1b" in list(ElementTree.fromstring(chart.of_cells(results.cells)).itertext())


def test_the_chart_puts_faster_higher_and_more_tokens_further_right(results):
    circles = ElementTree.fromstring(chart.of_cells(results.cells)).findall("{*}circle")
    (x1, ours1), (_, peer1), (x2, ours2), (_, peer2) = (
        (float(c.get("cx")), float(c.get("cy"))) for c in circles[:4]
    )
    assert x1 < x2 and peer2 < ours2 < ours1 < peer1


def test_a_table_is_aligned_text_or_markdown():
    table = Table("Title", ["block", "ratio"], [["bert", "1.50"]], ["A note."])
    assert str(table) == "Title\nblock  ratio\n------------\nbert    1.50\nA note.\n"
    assert (
        table.markdown() == "**Title**\n\n| block | ratio |\n| --- | ---: |\n| bert | 1.50 |\n\n- A note.\n"
    )


def test_times_have_three_digits():
    times = [2.5e-7, 9.996e-6, 9.9996e-4, 0.1234, 12.34, 1234]
    assert list(map(format_seconds, times)) == ["0.25 us", "10.0 us", "1.00 ms", "123 ms", "12.3 s", "1234 s"]


def rivals(settings, names=None):
    return [contender.name for contender in lineup(settings, names) if contender.role == "rival"]


def test_only_peers_of_the_same_precision_class_are_rivals():
    assert (
        rivals({})
        == rivals({"tolerance": 1e-3})
        == ["ort", "openvino", "openvino-w16", "torch", "torch-compile"]
    )
    assert rivals({"tolerance": 1e-2}) == ["openvino-bf16", "torch-bf16", "torch-compile-bf16"]
    assert rivals({"tolerance": 5e-2}) == ["ort-int8"]
    assert rivals({}, ["ort-int8", "torch"]) == ["torch"]


@pytest.mark.parametrize(("native", "role"), [("avx512", "shown"), ("avx2", "rival")])
def test_avx2_holds_the_peers_that_can_be_held_and_counts_the_other_only_if_it_has_no_more(
    monkeypatch, native, role
):
    monkeypatch.setattr(contenders, "find_target", lambda name: TARGETS[native])
    _, ort, openvino = lineup({"target": "avx2"}, ["ort", "openvino"])
    assert (ort.role, openvino.role, openvino.environment["ONEDNN_MAX_CPU_ISA"]) == (role, "rival", "AVX2")


def test_the_untuned_contender_cannot_see_the_tuned_ones_records():
    tuned, untuned = lineup({"tune": 5}, [])
    assert (tuned.options["tune"], untuned.options["tune"], untuned.fresh_cache) == (5, 0, True)
