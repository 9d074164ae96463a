"""`save_plan`, and starting from what it wrote."""

import copy
import shutil
import subprocess
import sys

import pytest
import torch

import ffncc
from ffncc.pytorch import restore
from tests import tiny_models as tiny
from tests.pytorch.models import mlp, same_state, tokens

IDS = torch.randint(3, tiny.VOCABULARY, (16, 16), generator=torch.Generator().manual_seed(0))
START = """
import sys, torch, transformers, ffncc
model = ffncc.accelerate(transformers.AutoModelForCausalLM.from_pretrained("model"), plan="plan.ffnplan")
with torch.no_grad():
    torch.save(model(torch.load("ids.pt")).logits, "logits.pt")
print(sorted(name for name in sys.modules if name.startswith(("tvm", "ffncc_backends"))))
"""


def writer():
    return tiny.make_model("llama", hidden_size=64, intermediate_size=128, tie_word_embeddings=True)


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    path, model = tmp_path_factory.mktemp("plan") / "plan.ffnplan", writer()
    ffncc.save_plan(ffncc.accelerate(model, tolerance=0.3, sample=IDS, target="avx2", tokens=128), path)
    return model, path


def test_another_process_gets_the_same_bits_with_no_compiler(planned):
    model, path = planned
    writer().save_pretrained(path.with_name("model"))
    torch.save(IDS.flip(0), path.with_name("ids.pt"))
    done = subprocess.run([sys.executable, "-c", START], cwd=path.parent, capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr
    assert torch.equal(torch.load(path.with_name("logits.pt")), model(IDS.flip(0)).logits)


def test_a_started_model_has_the_report_and_the_original_weights_and_can_be_saved_again(planned, tmp_path):
    model, path = planned
    started = ffncc.accelerate(writer(), plan=path, threads=1)
    assert repr(started.ffncc_report) == repr(model.ffncc_report) and "int" in repr(model.ffncc_report)
    ffncc.save_plan(started, tmp_path / "again.ffnplan")
    again = ffncc.accelerate(writer(), plan=tmp_path / "again.ffnplan")
    assert torch.equal(again(IDS).logits, model(IDS).logits)
    same_state(restore(started), writer())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda m: m.model.layers[1].mlp.up_proj.weight[3, 5].add_(1e-6),
            "layers.1.mlp.up_proj.weight has other",
        ),
        (lambda m: m.model.embed_tokens.weight[7].zero_(), "embed_tokens.weight has other values"),
        (lambda m: m.bfloat16(), "another dtype"),
        (lambda m: m.model.layers.pop(1), "only one of them has model.layers.1"),
        (lambda m: setattr(m.model.norm, "variance_epsilon", 0.5), "model.norm computes something"),
    ],
)
def test_a_plan_for_another_model_is_refused(change, message, planned):
    change(model := writer())
    with pytest.raises(ffncc.InputError, match=message):
        ffncc.accelerate(model, plan=planned[1])
    assert not hasattr(model, "ffncc_report")


@pytest.mark.parametrize("place", [0, 20, 100, 0.5, -1, "cut"])
def test_a_damaged_plan_is_refused(place, planned, tmp_path):
    content = bytearray(planned[1].read_bytes())
    if place == "cut":
        del content[-64:]
    else:
        content[len(content) // 2 if place == 0.5 else place] ^= 1
    (tmp_path / "damaged").write_bytes(content)
    with pytest.raises(ffncc.InputError, match=r"damaged: is (damaged|not a saved)"):
        ffncc.accelerate(writer(), plan=tmp_path / "damaged")


def test_a_plan_may_be_overwritten_while_it_runs(planned, tmp_path):
    model, path = planned
    started = ffncc.accelerate(writer(), plan=shutil.copy(path, live := tmp_path / "live"))
    live.write_bytes(bytes(path.stat().st_size))
    assert torch.equal(started(IDS).logits, model(IDS).logits)
    same_state(restore(started), writer())


def test_a_plan_of_only_the_ffns_leaves_the_rest(tmp_path):
    model = torch.nn.Sequential(mlp(), torch.nn.Softmax(0), torch.nn.Linear(24, 24)).eval()
    first = ffncc.accelerate(copy.deepcopy(model), ffn_only=True)
    ffncc.save_plan(first, tmp_path / "plan")
    assert torch.equal(ffncc.accelerate(model, plan=tmp_path / "plan")(tokens(3)), first(tokens(3)))
    assert model.ffncc_report.left == {"2": "the plan has no kernel for it"}


def test_mistakes_with_plans_are_named(planned, tmp_path):
    ffncc.compile(ffncc.trace(mlp(), x=24)).save(tmp_path / "block.ffn")
    for call, message in [
        (lambda: ffncc.save_plan(mlp(), tmp_path / "plan"), "not one that ffncc.accelerate returned"),
        (lambda: ffncc.accelerate(mlp(), plan=tmp_path / "absent"), "cannot read it"),
        (lambda: ffncc.accelerate(mlp(), plan=3), "set it to the path"),
        (lambda: ffncc.accelerate(mlp(), plan=tmp_path / "block.ffn"), "holds a single block"),
        (
            lambda: ffncc.accelerate(writer(), plan=planned[1], tolerance=0.01),
            "tolerance: the plan has settled",
        ),
        (lambda: ffncc.load_compiled(planned[1]), "a whole model's plan"),
    ]:
        with pytest.raises(ffncc.InputError, match=message):
            call()
