"""`torch.compile(backend="ffncc")`."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional

import ffncc
from ffncc.pytorch import restore
from ffncc.pytorch.running.launcher import Launcher
from tests import tiny_models as tiny
from tests.pytorch.models import D, block, error, layers, mlp, pair, tokens, written

IN_NUMPY = {"backend": "numpy"}


@pytest.fixture(autouse=True)
def fresh_graphs():
    torch.compiler.reset()


@pytest.fixture
def launches(monkeypatch):
    blocks, launch = [], Launcher.launch_checked

    def counted(self, inputs, dtypes):
        blocks.append(self.compiled)
        return launch(self, inputs, dtypes)

    monkeypatch.setattr(Launcher, "launch_checked", counted)
    return blocks


def compiled(model, **options):
    return torch.compile(model, backend="ffncc", options=IN_NUMPY, **options)


def ids(*shape):
    return torch.randint(3, tiny.VOCABULARY, shape, generator=torch.Generator().manual_seed(shape[-1]))


@pytest.mark.parametrize(
    ("name", "accelerated"),
    [("gpt2", False), ("llama", False), ("vit", False), ("t5", True), ("opt", True), ("mixtral", True)],
)
def test_a_family_gives_its_own_answer(name, accelerated, launches):
    original = tiny.make_model(name)
    model = ffncc.accelerate(copy.deepcopy(original), **IN_NUMPY) if accelerated else original
    fast = compiled(model)
    launches.clear()
    assert error(tiny.run(name, fast)[0], tiny.run(name, original)[0]) < 1e-4 and launches


@pytest.mark.parametrize("dynamic", [None, True])
def test_one_kernel_lies_between_two_attentions_and_other_shapes_build_none(dynamic, launches):
    model = tiny.make_model("bert", num_hidden_layers=3).bert
    fast = torch.compile(model, backend="ffncc", dynamic=dynamic)
    fast(ids(1, 7))
    first = launches[:]
    assert [len(each.report.precisions) for each in first[:4]] == [3, 6, 6, 3]
    for shape in (3, 5), (1, 1), (2, 11), (1, 7):
        launches.clear()
        assert error(fast(ids(*shape))[0], model(ids(*shape))[0]) < 1e-4
        assert list(map(id, launches)) == list(map(id, first))


def test_generation_keeps_the_plans_and_joins_the_kernels(launches):
    original = tiny.make_model("llama", hidden_size=64, intermediate_size=128, tie_word_embeddings=True)
    model = ffncc.accelerate(
        copy.deepcopy(original), tolerance=0.3, sample=ids(16, 16), target="avx2", tokens=128
    )
    settings = {
        "max_new_tokens": 4,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    prompts = [{"input_ids": ids(*shape), "attention_mask": torch.ones(shape)} for shape in ((1, 5), (2, 3))]
    prompts[1]["attention_mask"][0, 0] = 0
    planned = [model.generate(**prompt, **settings).logits for prompt in prompts]
    model.forward = torch.compile(model.forward, backend="ffncc")
    for prompt, expected in zip(prompts, planned, strict=True):
        model.generate(**prompt, **settings)
        launches.clear()
        found = model.generate(**prompt, **settings).logits
        assert len(launches) == 4 * (tiny.DEPTH + 2)
        exact = original.generate(**prompt, **settings).logits
        assert error(found[0], exact[0]) > 1e-4 and error(torch.cat(found), torch.cat(expected)) < 0.02
    formats = {name: kind for each in launches for name, kind in each.report.precisions.items()}
    wanted = [each.report.precisions for each in model.ffncc_report.replaced.values()]
    assert formats == {name: kind for each in wanted for name, kind in each.items()}


def test_a_joined_kernel_redoes_the_tokens_that_any_of_its_blocks_doubts(launches):
    wide = {
        "first": nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)),
        "second": nn.Linear(64, 64),
    }
    model = written(lambda self, x, unused=None: self.second(self.first(x).tanh()), **wide)
    x = torch.randn(200, 64, generator=torch.Generator().manual_seed(0))
    original, model = pair(model, tolerance=0.1, sample=x, target="avx2", tokens=128)
    fast, x = torch.compile(model, backend="ffncc"), torch.cat([1e3 * x[:1], x[1:]])
    fast(x)
    launches.clear()
    y, expected = fast(x), original(x)
    assert len(launches) == 1 and error(y[:1], expected[:1]) < 1e-3 < error(y, expected) < 0.1


CHANGES = {
    "a step": lambda m: m.up.weight.mul_(2),
    "one number, through data": lambda m: m.down.weight.data[3, 4].add_(9),
    "a bias, through NumPy": lambda m: m.up.bias.detach().numpy().__iadd__(1),
    "new data": lambda m: setattr(m.up.weight, "data", m.up.weight.data.flip(0)),
    "a new parameter": lambda m: setattr(m.up, "weight", nn.Parameter(-m.up.weight)),
    "a state dict": lambda m: m.load_state_dict({k: 2 * v for k, v in m.state_dict().items()}),
    "eps": lambda m: setattr(m.norm, "eps", 0.5),
    "a new activation": lambda m: setattr(m, "act", nn.ReLU()),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("dynamic", [None, True])
def test_a_change_to_a_plain_model_is_followed(change, dynamic, launches):
    model, x = block(), tokens(3)
    fast = compiled(model, dynamic=dynamic)
    for _ in range(2):
        before = fast(x)
        CHANGES[change](model)
        launches.clear()
        assert error(fast(x), model(x)) < 1e-5 and launches
    assert change in ("eps", "a new activation") or not torch.equal(before, fast(x))


def test_modules_of_one_class_share_a_graph_and_not_their_weights(hashed, launches):
    first, x = mlp(), tokens(3)
    second = copy.deepcopy(first)
    second[0].weight.neg_()
    models = {model: compiled(model) for model in (first, second)}
    for _ in range(2):
        hashed.clear()
        assert all(error(fast(x), model(x)) < 1e-5 for model, fast in models.items())
    assert not hashed and launches[:2] == launches[2:] and launches[0] is not launches[1]
    first[0].weight.data, second[0].weight.data = second[0].weight.data, first[0].weight.data
    assert all(error(fast(x), model(x)) < 1e-5 for model, fast in models.items())


def test_an_array_from_before_the_first_call_can_still_be_written_to(caplog):
    model, x = mlp(), tokens(3)
    array, fast = model[0].weight.detach().numpy(), compiled(model)
    fast(x)
    array *= 2
    assert error(fast(x), model(x)) < 1e-5 and "shares the memory" in caplog.text


def test_a_change_to_an_accelerated_model_pauses_its_joined_kernel_for_as_long_as_it_lasts(launches):
    original, model = pair(nn.Sequential(block(), nn.Softmax(-1), block()).eval(), **IN_NUMPY)
    fast, x = compiled(model), tokens(3)
    fast(x)
    with (
        original[2].act.register_forward_hook(lambda *a: -a[2]),
        model[2].act.register_forward_hook(lambda *a: -a[2]),
    ):
        assert error(fast(x), original(x)) < 1e-5 and model.ffncc_report.paused
    launches.clear()
    assert error(fast(x), original(x)) < 1e-5 and len(launches) == 1 and not model.ffncc_report.paused
    for each in model, original:
        each.state_dict()["0.up.weight"].mul_(2)
    assert error(fast(x), original(x)) < 1e-5
    restore(model)
    assert error(fast(x), original(x)) < 1e-5


def writes_to_its_input(self, x):
    y = self.down(self.up(x).relu())
    x.mul_(2)
    return y + self.down(self.up(x).relu())


def writes_through_a_view(self, x):
    hidden = self.up(x)
    hidden[..., :5].zero_()
    return self.down(hidden)


def writes_through_dropout(self, x):
    hidden = self.up(x)
    functional.dropout(hidden, 0.5, False).relu_()
    return self.down(hidden)


def writes_to_a_weight(self, x):
    y = self.up(x)
    self.down.weight.data.mul_(2)
    return self.down(y)


def sets_items(self, x):
    hidden = self.up(x)
    hidden[0] = 1
    return self.down(hidden)


def draws(self, x):
    return self.down(functional.dropout(self.up(x), 0.5, True)) + torch.rand_like(x)


def returns_views(self, x):
    y = self.down(self.up(x))
    return y, y[..., :3]


def branches(self, x):
    hidden = self.up(x)
    return self.down(hidden.relu() if hidden.sum() > 0 else hidden.tanh())


def broadcasts(self, x):
    return self.down(self.up(x) * self.up(x.mean(1, keepdim=True)) + self.up(x[:1]))


def reshapes(self, x):
    rows = self.up(x).view(-1, 40)
    return self.down(rows).view(x.shape) + x, rows, self.down(rows.view(x.shape[1], len(x), 40))


def transposes(self, x):
    return self.down(self.up(x.transpose(0, 1)).transpose(0, 1)) + x, self.up(x).mT


def relies_on_strides(self, x):
    columns = x.mT.contiguous().mT
    y = columns + self.down(self.up(columns))
    return y.mT.view(len(x), x.shape[1] * D)


def casts(self, x):
    return self.down(self.up(x).round().int().float()), self.up(x) > 0, self.up(x).double(), self.up(x).half()


@pytest.mark.parametrize(
    "forward",
    [
        *(writes_to_its_input, writes_through_a_view, writes_through_dropout, writes_to_a_weight, sets_items),
        *(draws, returns_views, branches, broadcasts, reshapes, transposes, relies_on_strides, casts),
    ],
)
def test_code_that_a_kernel_cannot_take_whole_keeps_its_meaning(forward):
    model = written(forward, **layers())
    fast = compiled(copy.deepcopy(model))
    for shape in (2, 3), (4, 5), (4, 0), (1, 1):
        results = []
        for each in fast, model:
            torch.manual_seed(0)
            results.append([each(x := tokens(*shape)), x])
            if forward is returns_views:
                results[-1][0][1].zero_()
        torch.testing.assert_close(*results, rtol=2e-3, atol=1e-4, equal_nan=True)


@torch.library.custom_op("ffncc_tests::double", mutates_args=["x"])
def double_in_place(x: torch.Tensor) -> None:
    x.mul_(2)


# Each gets a dense layer's result and a spare tensor of its shape.
WRITES = {
    "foreach": lambda h, spare: torch._foreach_mul_([h, spare], 2.0),
    "out": lambda h, spare: torch.add(h, 1, out=spare),
    "out, to the result": lambda h, spare: torch.sin(spare, out=h),
    "two outs": lambda h, spare: torch.cummax(spare, 0, out=(h, torch.zeros_like(h).long())),
    "a flag": lambda h, spare: functional.threshold(h, 0.1, 5.0, True),
    "an overload": lambda h, spare: torch.ops.aten.mul_.Scalar(h, 3),
    "a custom operator": lambda h, spare: double_in_place(h),
    "a strided view": lambda h, spare: h[..., ::2].zero_(),
    "heads": lambda h, spare: h.unflatten(-1, (4, -1))[:, :, 1].neg_(),
    "data": lambda h, spare: h.data.clamp_(min=0),
    "an idle dropout": lambda h, spare: functional.alpha_dropout(h, 0.5, False).relu_(),
    "a mask": lambda h, spare: h.__setitem__(h > 0, 0.0),
    "statistics": lambda h, spare: functional.batch_norm(
        spare.flatten(0, 1), h[0, 0], h[0, 1], training=True
    ),
    "transpose_": lambda h, spare: h.transpose_(0, 1),
    "unsqueeze_": lambda h, spare: h.unsqueeze_(0).squeeze_(0).unsqueeze_(1),
    "as_strided_": lambda h, spare: h.as_strided_((3, 40), (80, 1)),
    "the argument's shape": lambda h, spare: spare.transpose_(0, 1),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_in_place_is_kept_whatever_its_name(write, mode):
    model, change = written(None, **layers()), WRITES[write]

    def forward(x, spare):
        h, same = model.up(x), model.up(x)
        odd, before = h[..., 1::2], model.down(h)
        change(h, spare)
        return h, same, odd, before, model.down(h)

    with mode():
        spares = [torch.arange(240.0).reshape(2, 3, 40) for _ in range(2)]
        found = compiled(forward)(tokens(2, 3), spares[0])
        torch.testing.assert_close((found, spares[0]), (forward(tokens(2, 3), spares[1]), spares[1]))


@pytest.mark.parametrize("accelerated", [False, True])
def test_a_write_to_an_argument_that_is_a_weight_counts_at_once(accelerated):
    def results(model, prepare):
        forward = prepare(lambda x, other: (other.mul_(2), model(x))[1])
        return forward(tokens(3), torch.ones(40, D)), forward(tokens(3), model.state_dict()["0.weight"])

    model = ffncc.accelerate(mlp(), **IN_NUMPY) if accelerated else mlp()
    torch.testing.assert_close(results(model, compiled), results(mlp(), lambda forward: forward))


def rotary(h, table, change=lambda straight: None):
    heads = h.view(2, 3, 4, 10).transpose(1, 2)
    straight = heads * table.cos().unsqueeze(1)
    change(straight)
    return straight + torch.cat((-heads[..., 5:], heads[..., :5]), dim=-1) * table.sin().unsqueeze(1)


def test_a_rotary_embedding_joins_the_kernel_of_its_projection(caplog):
    model = tiny.make_model("llama", num_hidden_layers=2)
    with caplog.at_level("INFO", "ffncc"):
        assert error(compiled(model)(ids(2, 5)).logits, model(ids(2, 5)).logits) < 1e-4
    assert any(line.split().count("rotated") == 2 and "linear" in line for line in caplog.messages)


HIDING = {
    "where": lambda h, bad: torch.where(bad.isfinite(), h + bad, 0.0),
    "masked_fill": lambda h, bad: (h * bad).masked_fill(~bad.isfinite(), 1.0),
    "a comparison": lambda h, bad: torch.where(h > 0, h.log(), h),
    "a slice": lambda h, bad: (h + bad)[..., 3:],
    "a rotation": lambda h, bad: rotary(h + bad, bad[..., 10:20]),
    "a rotation with a write": lambda h, bad: rotary(h, bad[..., 10:20], lambda straight: straight.zero_()),
}


@pytest.mark.parametrize("way", HIDING)
def test_a_value_that_the_code_hides_stays_hidden(way):
    model, hide = written(None, **layers()), HIDING[way]
    bad = torch.linspace(-1, 1, 240).reshape(2, 3, 40)
    bad[0, 1, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])

    def forward(x, bad):
        return hide(model.up(x), bad)

    found, expected = compiled(forward)(tokens(2, 3), bad), forward(tokens(2, 3), bad)
    torch.testing.assert_close(found, expected, equal_nan=True, rtol=1e-4, atol=1e-4)


def test_an_activation_in_place_does_not_part_a_kernel(launches):
    model = mlp(nn.ReLU(inplace=True))
    assert error(compiled(model)(tokens(3)), model(tokens(3))) < 1e-5 and len(launches) == 1


def test_running_statistics_go_on_changing():
    model = nn.Sequential(nn.Linear(D, D), nn.BatchNorm1d(D), nn.Linear(D, D))
    fast = compiled(copy.deepcopy(model))
    for is_training in True, False, True, False:
        assert error(fast.train(is_training)(tokens(9)), model.train(is_training)(tokens(9))) < 1e-4


@pytest.mark.parametrize("accelerated", [False, True])
def test_16_bit_models_and_autocast_get_their_own_dtypes(accelerated, launches):
    exact, prepare = (
        block()(tokens(3)),
        (lambda m: ffncc.accelerate(m, **IN_NUMPY)) if accelerated else lambda m: m,
    )
    y = compiled(prepare(block().bfloat16()))(tokens(3).bfloat16())
    assert y.dtype == torch.bfloat16 and error(y.float(), exact) < 0.03
    fast = compiled(prepare(mlp()))
    launches.clear()
    with torch.autocast("cpu"):
        assert error(fast(tokens(3)), mlp()(tokens(3))) < 0.03 and len(launches) == 1


def test_with_gradients_on_the_kernels_run_and_the_backward_pass_raises(launches):
    model = mlp()
    with torch.enable_grad():
        y = compiled(model)(tokens(3))
        assert error(y, model(tokens(3))) < 1e-5 and launches
        with pytest.raises(ffncc.UnsupportedError, match="no backward pass"):
            y.sum().backward()


def test_transforms_are_left_to_pytorch(caplog):
    model = mlp()
    y = compiled(lambda x: torch.vmap(model)(x))(tokens(2, 3))
    assert error(y, model(tokens(2, 3))) < 1e-5 and "leaves a graph as it is" in caplog.text


@pytest.mark.parametrize("accelerated", [False, True])
def test_the_kernels_end_with_their_model(accelerated, launches):
    model = nn.Sequential(block(), nn.Softmax(-1), block()).eval()
    compiled(ffncc.accelerate(model, **IN_NUMPY) if accelerated else model)(tokens(3))
    kernel = weakref.ref(launches.pop())
    del model, launches[:]
    gc.collect()
    gc.collect()
    assert kernel() is None


def test_a_tolerance_is_refused_with_the_way_to_get_one():
    with pytest.raises(Exception, match=r"call ffncc\.accelerate on the model first"):
        torch.compile(mlp(), backend="ffncc", options={"tolerance": 0.1})(tokens(3))
