"""An accelerated model's life: inputs, saving, restoring, failures, memory and threads."""

import copy
import gc
import io
import mmap
import os
import pickle
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import ffncc
import ffncc.hosts.blocks
import ffncc.tuning
from ffncc.pytorch import restore
from ffncc.pytorch.planning import gpu
from ffncc.pytorch.weights.pages import unmap_file_pages
from tests.pytorch.models import D, error, mlp, pair, same_state, tokens, written


@pytest.fixture
def models():
    return pair(mlp())


@pytest.mark.parametrize(
    "x",
    [
        tokens(0),
        tokens(),
        tokens(2, 3, 4),
        tokens(7, 3).transpose(0, 1),
        tokens(9)[::2],
        tokens().expand(3, D),
    ],
)
def test_any_layout_of_tokens_gives_the_same_answer(models, x):
    original, model = models
    torch.testing.assert_close(model(x), original(x), rtol=1e-5, atol=1e-5)


def test_a_wrong_width_or_device_is_refused_before_the_kernel_reads_it(models):
    with pytest.raises(ffncc.ShapeError, match=f"d_model = {D}"):
        models[1](torch.ones(3, D - 1))
    with pytest.raises(ffncc.Error, match="runs on cpu"):
        models[1](torch.ones(3, D, device="meta"))


def test_calls_that_change_nothing_are_allowed(models):
    original, model = models
    assert model.to("cpu").float().eval().requires_grad_(False).share_memory() is model
    assert [p.shape for p in model.parameters()] == [p.shape for p in original.parameters()]
    assert all(isinstance(p, nn.Parameter) for p in model.parameters())
    assert torch.equal(model[0].weight[3:], original[0].weight[3:])
    assert model[3].bias.tolist() == original[3].bias.tolist()
    assert error(model(tokens(3)), original(tokens(3))) < 1e-5


def test_a_layer_called_outside_its_block_is_right_and_warns(models):
    original, model = models
    with pytest.warns(UserWarning, match="0.weight is used outside"):
        assert error(model[0](tokens(3)), original[0](tokens(3))) < 1e-6


def test_saved_state_is_the_originals(models):
    original, model = models
    assert safetensors.torch.save(model.state_dict()) == safetensors.torch.save(original.state_dict())
    torch.save(dict(model.named_parameters()), file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()))["0.weight"], original[0].weight)
    with pytest.raises(ffncc.Error, match="cannot be pickled"):
        pickle.dumps(model)


def test_restore_gives_back_a_model_that_trains_and_accelerates_again(models):
    original, model = models
    clone = copy.deepcopy(model)
    same_state(restore(model), original)
    assert vars(model).keys() == vars(original).keys()
    with torch.enable_grad():
        model.train()(tokens(3)).sum().backward()
    assert model[0].weight.grad.any()
    assert error(clone(tokens(3)), original(tokens(3))) < 1e-5
    for each in (model, original):
        each[0].weight.mul_(2)
    assert error(ffncc.accelerate(model.eval())(tokens(3)), original(tokens(3))) < 1e-5


@pytest.mark.parametrize(
    "prepare", [lambda m: m, lambda m: torch.compile(m, backend="aot_eager", fullgraph=True)]
)
@pytest.mark.parametrize("frozen", [False, True])
def test_a_forward_pass_with_gradients_on_works_and_its_backward_raises(prepare, frozen):
    original, model = pair(mlp().requires_grad_(not frozen))
    with torch.enable_grad():
        y = prepare(model)(tokens(3).requires_grad_(frozen))
        assert error(y, original(tokens(3))) < 1e-5
        with pytest.raises(ffncc.Error, match="no backward pass"):
            y.sum().backward()


def test_a_model_accelerated_in_inference_mode_works_outside_it():
    original, model = mlp(), mlp()
    with torch.inference_mode():
        ffncc.accelerate(model)
    with torch.enable_grad():
        assert error(model(tokens(3)), original(tokens(3))) < 1e-5
    same_state(model, original)


@pytest.mark.parametrize("fault", ["a wrong kernel", "an interrupt"])
def test_a_failure_halfway_leaves_the_model_as_it_was(fault, monkeypatch):
    model, compile = nn.Sequential(mlp(), mlp(nn.ReLU())).eval(), ffncc.hosts.blocks.build_checked

    def faulty(graph, *settings):
        if graph.name == "0":
            faulty.first = graph
        elif fault == "an interrupt":
            raise KeyboardInterrupt
        return compile(faulty.first, *settings)

    monkeypatch.setattr(ffncc.hosts.blocks, "build_checked", faulty)
    parameters, attributes = list(model.parameters()), [set(vars(module)) for module in model.modules()]
    with pytest.raises(ffncc.AccuracyError if fault == "a wrong kernel" else KeyboardInterrupt):
        ffncc.accelerate(model, backend="numpy")
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert [set(vars(module)) for module in model.modules()] == attributes


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (dict, {}, "expected a torch.nn.Module"),
        (lambda: mlp().train(), {}, r"model.eval\(\)"),
        (lambda: ffncc.accelerate(mlp()), {}, "accelerated already"),
        (lambda: mlp().to("meta"), {}, "on the meta device"),
        (mlp, {"tolerence": 0.1}, "did you mean tolerance"),
        (mlp, {"target": "cuda"}, "the model is on cpu"),
    ],
)
def test_bad_input_gets_a_clear_error(model, options, message):
    with pytest.raises(ffncc.Error, match=message):
        ffncc.accelerate(model(), **options)


def test_the_originals_are_freed():
    model = written(lambda self, x, unused=None: self.net(x), net=mlp())
    storages = [weakref.ref(parameter.untyped_storage()) for parameter in model.parameters()]
    assert all(storage() is not None for storage in storages)
    gc.disable()
    try:
        ffncc.accelerate(model)
    finally:
        gc.enable()
    assert [storage() for storage in storages] == [None] * 4


def test_pages_of_a_mapped_checkpoint_leave_memory_unless_they_were_edited(tmp_path):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    size = 1 << 24
    (path := tmp_path / "weights").write_bytes(b"\x07" * size)
    with path.open("rb") as file:
        maps = [mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY) for _ in range(2)]
    clean, edited = (torch.frombuffer(each, dtype=torch.uint8) for each in maps)
    edited[size // 2] = 9
    assert clean.max() == 7
    before = resident()
    unmap_file_pages([clean, edited])
    assert before - resident() > 0.8 * size
    assert (clean.min(), edited.max()) == (7, 9)


def kernel_of(model):
    return model.forward.stand_in.runner.launcher.native


def test_kernels_run_on_pytorchs_threads_and_follow_their_count(models):
    original, model = models
    x, count = tokens(4096), torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            expected = original(x)
            tasks = set(Path("/proc/self/task").iterdir())
            assert error(model(x), expected) < 1e-5
            assert kernel_of(model).threads == threads
            assert set(Path("/proc/self/task").iterdir()) <= tasks
    finally:
        torch.set_num_threads(count)


def test_calls_from_many_threads_agree(models):
    original, model = models
    batches = [tokens(300, seed=seed) for seed in range(16)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(torch.no_grad()(model), batches))
    assert all(error(y, original(x)) < 1e-5 for x, y in zip(batches, results, strict=True))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_the_same_answer_and_does_not_hang(models):
    model, x = models[1], tokens(4096)
    expected = model(x).numpy()
    if (child := os.fork()) == 0:
        signal.alarm(120)
        os._exit(int((model(x).numpy() != expected).any()))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA build of PyTorch, and a GPU")
def test_a_cuda_model_gets_cuda_kernels(monkeypatch):
    monkeypatch.setattr(gpu, "seconds", lambda call, device: 1 if call.func.__name__ == "attempt" else 2)
    original, model = pair(mlp().cuda())
    assert [each.report.target for each in model.ffncc_report.replaced.values()] == ["cuda"]
    y = model(tokens(5).cuda())
    assert y.is_cuda and error(y.cpu(), original(tokens(5).cuda()).cpu()) < 1e-5


@pytest.mark.parametrize(
    "change",
    [
        lambda part: part.half(),
        lambda part: part.train(),
        lambda part: part.load_state_dict({key: 2 * value for key, value in part.state_dict().items()}),
    ],
)
def test_a_change_refused_on_a_submodule_changes_nothing(change):
    body = nn.Sequential(nn.Embedding(5, 24), mlp())
    original, model = pair(nn.Sequential(body).eval(), backend="numpy")
    with pytest.raises(ffncc.Error, match="restore"):
        change(model[0])
    same_state(model, original)
    assert not any(module.training for module in model.modules())


def test_without_pytorch_the_error_comes_on_the_call():
    script = (
        "import inspect, sys; sys.modules['torch'] = None; import ffncc\n"
        "print('accelerate' in dict(inspect.getmembers(ffncc))); ffncc.accelerate(None)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.stdout == "True\n" and "UnsupportedError: accelerate needs PyTorch" in result.stderr


def test_each_shape_is_tuned_once_with_a_share_of_the_seconds(monkeypatch):
    shares = []

    def tune(kernel, seconds, *args, **kwargs):
        shares.append(seconds)
        return ffncc.tuning.tune(kernel, 1e-9, *args, **kwargs)

    monkeypatch.setattr("ffncc.compiler.build.tune", tune)
    blocks = nn.Sequential(mlp(), mlp(), mlp(), nn.Linear(24, 24)).eval()
    original, model = pair(blocks, tune=30, sample=tokens(128))
    assert shares == [15, 15]
    assert all(each.report.tuning for each in model.ffncc_report.replaced.values())
    assert error(model(tokens(3)), original(tokens(3))) < 1e-5
