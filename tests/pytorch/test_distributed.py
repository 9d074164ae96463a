import json
import os
import re
import socket
import subprocess
import sys

import pytest

import ffncc
from ffncc.distributed import ShardedBlock
from tests import tiny_models as tiny

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    tiny.make_model("bert").save_pretrained(folder / "model")
    return folder


def run_together(commands, environments, root):
    processes = [
        subprocess.Popen(
            [sys.executable, *command], cwd=root, env=os.environ | LOOPBACK | more, stdout=subprocess.PIPE
        )
        for command, more in zip(commands, environments, strict=True)
    ]
    try:
        outputs = [process.communicate(timeout=280)[0].decode() for process in processes]
    finally:
        for process in processes:
            process.terminate()
    assert not any(process.returncode for process in processes)
    return outputs


@pytest.fixture(scope="module")
def seen(folder, pytestconfig):
    commands = [["-m", "tests.pytorch.ranks", str(rank), folder] for rank in range(2)]
    return list(map(json.loads, run_together(commands, [{}, {}], pytestconfig.rootpath)))


def test_both_ranks_get_the_whole_blocks_answer(seen):
    assert seen[0]["errors"] == seen[1]["errors"]
    assert len(seen[0]["errors"]) == 4 and max(seen[0]["errors"].values()) < 1e-5
    assert seen[0]["empty"] == [0, tiny.D_MODEL]


def test_the_joint_check_passes_a_tie_in_the_router_and_refuses_a_wrong_sum(seen):
    for rank in seen:
        assert rank["ties"] == [None, None]
        assert all("AccuracyError" in message and "over 2 ranks" in message for message in rank["wrong"])


def test_ranks_that_pass_different_inputs_are_told_unless_only_last_bits_differ(seen):
    for close, far in (rank["other inputs"] for rank in seen):
        assert close is None and "different inputs" in far


def test_a_rank_reads_half_of_each_matrix(seen):
    half = tiny.D_FF // 2
    assert [seen[1]["read"][key] for key in ("w1", "b1", "w2")] == [
        [half, tiny.D_MODEL],
        [half],
        [tiny.D_MODEL, half],
    ]


def test_a_rank_that_cannot_build_tells_the_other(seen):
    assert seen[0]["bad layer"].startswith("RankError") and "has no layer 99" in seen[1]["bad layer"]


@pytest.mark.parametrize("fault", ["silence", "death"])
def test_a_lost_rank_is_an_error_and_not_a_hang(seen, fault):
    assert seen[0][fault].startswith("RankError: rank 0: another rank died or did not answer")


def test_outside_a_job_the_error_names_torchrun(folder, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(ffncc.InputError, match="torchrun"):
        ShardedBlock(folder / "model", 0)


def test_the_two_rank_example_runs_under_torchrun(folder, pytestconfig):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    [output] = run_together(
        [[*launch, "examples/two_ranks.py", folder / "model", "1"]], [{}], pytestconfig.rootpath
    )
    lines = sorted(re.findall(r"rank (\d) of 2: \d+ weights, error (\S+), y\[0, 0\] = (-?\d+\.\d+)", output))
    assert [rank for rank, _, _ in lines] == ["0", "1"]
    assert lines[0][2] == lines[1][2] and float(lines[0][1]) < 1e-5
