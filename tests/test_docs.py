import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from ffncc.cli import main
from ffncc.runtime.targets import TARGETS
from ffncc_backends.tvm.cpu.model_schedule import default_schedule
from ffncc_backends.tvm.cpu.schedule import KNOBS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
HUB_PAGES = ["whole-models.md", "generation.md"]  # Their programs download models.


def code_blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("checkout")
@pytest.mark.parametrize(
    ("page", "language"),
    [
        *(pytest.param(page, "python", id=page.name) for page in PAGES if code_blocks(page)),
        *(pytest.param(ROOT / "docs" / name, "py", id=name, marks=pytest.mark.hub) for name in HUB_PAGES),
    ],
)
def test_a_pages_python_runs(page, language):
    names = {"__name__": "__main__"}
    for block in code_blocks(page, language):
        exec(compile(block, page.name, "exec"), names)


@pytest.mark.hub
@pytest.mark.usefixtures("checkout")
def test_the_readmes_main_job_gives_the_reference_librarys_embeddings():
    from sentence_transformers import SentenceTransformer

    [command] = re.findall(r"\.venv/bin/ffncc (run .*)", (ROOT / "README.md").read_text())
    arguments = shlex.split(command)
    assert main(arguments) == 0
    texts = [line for line in Path(arguments[-3]).read_text().splitlines() if line]
    cosines = np.vecdot(np.load(arguments[-1]), SentenceTransformer(arguments[1]).encode(texts))
    assert 0.999 < cosines.min() < 0.99999


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in {
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            }


def test_the_cpu_page_lists_every_target_and_knob():
    listed = re.findall(r"^\| `([\w-]+)` \|", (ROOT / "docs/cpu.md").read_text(), re.MULTILINE)
    assert listed[: len(TARGETS)] == list(TARGETS)
    model_knobs = default_schedule(TARGETS["avx2"])
    assert set(listed[len(TARGETS) :]) == {"threads", "chunk_tokens", *KNOBS, *model_knobs}
