"""What users stored with ffncc 0.1.0. That release wrote the files in released/, on the emulated GPU."""

import json
import shutil
from pathlib import Path

import pytest

import ffncc
from ffncc import cache, emit
from tests.backends.cuda.graphs import BFLOAT16, error_of, kernel_for, lowered
from tests.blocks import make_graph

RELEASED = Path(__file__).with_name("released")
# By form and precision: the record's file name, its content, and the tile that it gives each matrix.
RECORDS = json.loads((RELEASED / "records.json").read_text())


@pytest.mark.parametrize(("form", "tolerance"), [("parallel", 1e-5), ("mixtral", 1e-2)])
def test_an_emitted_folder_opens_whole(installed, form, tolerance):
    f = emit.load(RELEASED / form)
    assert error_of(f, make_graph(form, 8, 16), 5) < tolerance == f.report.tolerance


def stored(monkeypatch, tmp_path, entry, content=None):
    monkeypatch.setenv("FFNCC_CACHE_DIR", str(tmp_path))
    (tmp_path / "tuning").mkdir(exist_ok=True)
    cache.write_entry(tmp_path / "tuning" / entry["file"], (content or json.dumps(entry["record"])).encode())


@pytest.mark.parametrize("name", RECORDS)
def test_a_tuning_record_gives_each_matrix_its_tile(emulated, monkeypatch, tmp_path, name):
    form, precision = name.split()
    graph = lowered(make_graph(form), BFLOAT16 if precision == "bfloat16" else None)
    stored(monkeypatch, tmp_path, RECORDS[name])
    kernel = kernel_for(graph, emulated, ours=False)
    names = dict(zip(kernel.plan.graph.weights, (weight.name for weight in graph.weights), strict=True))
    schedule, matmuls = kernel.schedule(8), kernel.plan.matmuls.items()
    tiles = {names[step.panel.weights[0]]: schedule[f"tile_{place}"] for place, step in matmuls}
    assert tiles == RECORDS[name]["tiles"]
    assert all(schedule[f"splits_{place}"] == 2 * step.can_split_k for place, step in matmuls)


@pytest.mark.parametrize(
    ("old", "new"),
    [('"tile_1": 2', '"tile_1": 99'), ('"tile_1": 2', '"tile_1": 2.0'), ("tile_1", "x"), ("{", "[")],
)
def test_a_spoilt_record_leaves_the_default(emulated, monkeypatch, tmp_path, old, new):
    graph, entry = lowered(make_graph("bert")), RECORDS["bert float32"]
    default = kernel_for(graph, emulated, ours=False).schedule(8)
    stored(monkeypatch, tmp_path, entry, json.dumps(entry["record"]).replace(old, new))
    assert kernel_for(graph, emulated, ours=False).schedule(8) == default


@pytest.mark.parametrize("name", ["block.json", "weights.npz"])
@pytest.mark.parametrize("kept", [0, 100])
def test_a_damaged_file_in_a_folder_is_named(tmp_path, name, kept):
    folder = Path(shutil.copytree(RELEASED / "parallel", tmp_path / "block"))
    (folder / name).write_bytes((folder / name).read_bytes()[:kept])
    with pytest.raises(ffncc.InputError, match=f"^[^(]*{name}: is missing or damaged"):
        emit.load(folder)
