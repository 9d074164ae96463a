import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ffncc.frontends.terms import ROW, NotRowwise, Tensor, Terms
from ffncc.frontends.terms import functions as f
from ffncc.hosts.partitioner import MOST_MATMULS_IN_A_CHAIN, Operation, Partition, find_partitions
from ffncc.ir.record import to_record
from ffncc.ir.reference import outputs_of

WIDTH, BATCH, LENGTH = 4, 2, 3
# Each operator on arrays, and on tensors if it has a translation.
OPERATORS = {
    "add": (np.add, lambda a, b: a + b),
    "dense": (np.matmul, f.matmul),
    "tanh": (np.tanh, f.ELEMENTWISE["tanh"]),
    "positive": (lambda x: x > 0, lambda x: x > 0),
    "where": (np.where, f.where),
    "same": (lambda x: x, lambda x: x),
    "shaped_like": (lambda x, size: x, lambda x, size: x),
    "size": (np.shape, None),
    "mix": (lambda *xs: np.cumsum(sum(xs), axis=1) / LENGTH, None),
    "negate_in_place": (lambda x: np.negative(x, out=x), None),
}


class Model:
    def __init__(self):
        self.terms, self.operations, self.rng = Terms(), [], np.random.default_rng(0)
        self.arrays = {"x": self.rng.standard_normal((BATCH, LENGTH, WIDTH))}
        self.arrays["positions"] = self.rng.standard_normal((1, LENGTH, WIDTH))

    def op(self, operator, *inputs):
        if operator == "dense":
            inputs = (*inputs, f"w{len(self.arrays)}")
            self.arrays[inputs[-1]] = self.rng.standard_normal((WIDTH, WIDTH), np.float32) / 2
        name = f"{operator}{len(self.operations)}"
        self.operations.append(Operation(operator, name, inputs, [name], operator == "negate_in_place"))
        return name

    def layer(self, x):
        mixed = self.op("mix", *(self.op("dense", x) for _ in "qkv"))
        x = self.op("add", self.op("dense", mixed), x)
        return self.op("add", self.op("dense", self.op("tanh", self.op("dense", x))), x)

    def source(self, value):
        if value.startswith("size"):
            return None
        if value in self.arrays and value.startswith("w"):
            return Tensor.literal(self.terms, self.arrays[value], value)
        batch = self.run(self.operations)[value].shape[0] if len(self.operations) < 100 else BATCH
        dtype = np.dtype(bool if value.startswith("positive") else np.float32)
        return Tensor.input(self.terms, value, WIDTH, (batch, LENGTH, ROW), dtype)

    def translate(self, operation, tensors):
        if not (function := OPERATORS[operation.node][1]):
            raise NotRowwise("mixes tokens")
        return [function(*map(tensors.get, operation.inputs))]

    def run(self, steps):
        values = {name: array.copy() for name, array in self.arrays.items()}
        for step in steps:
            inputs = [values[value] for value in step.inputs]
            if isinstance(step, Partition):
                [shape] = {x.shape for x in inputs}
                made = [
                    y.reshape(shape) for y in outputs_of(step.graph, *(x.reshape(-1, WIDTH) for x in inputs))
                ]
            else:
                made = [OPERATORS[step.node][0](*inputs)]
            assert not values.keys() & step.outputs
            values |= zip(step.outputs, made, strict=True)
        return values

    def cut(self, *results):
        made = find_partitions(self.operations, results, self)
        got, expected = self.run(made.steps), self.run(self.operations)
        for result in results:
            np.testing.assert_allclose(got[result], expected[result], rtol=1e-9, atol=1e-12)
        assert set(made.left) == {step for step in made.steps if isinstance(step, Operation)}
        return made


def matmul_counts(made):
    return [len(partition.graph.matmuls) for partition in made.partitions]


def test_all_between_two_attention_calls_is_one_partition_and_equal_layers_are_equal():
    model, x = Model(), "x"
    for _ in range(3):
        x = model.layer(x)
    made = model.cut(x)
    assert matmul_counts(made) == [3, 6, 6, 3]
    assert list(made.left.values()) == ["mixes tokens"] * 3
    assert to_record(made.partitions[1].graph) == to_record(made.partitions[2].graph)


def test_a_value_that_the_host_reads_too_is_an_output():
    model = Model()
    hidden = model.op("dense", "x")
    y = model.op("dense", model.op("tanh", hidden))
    [partition] = model.cut(y, model.op("mix", hidden)).partitions
    assert list(partition.outputs) == [hidden, y]


def test_an_operand_that_broadcasts_along_tokens_is_left():
    model = Model()
    made = model.cut(model.op("dense", model.op("add", "x", "positions")))
    assert matmul_counts(made) == [1]
    assert "broadcasts" in made.left[model.operations[0]]


def test_a_partition_without_a_matmul_is_left():
    model = Model()
    made = model.cut(model.op("tanh", model.op("mix", model.op("dense", "x"))))
    assert "gain nothing" in made.left[model.operations[-1]]


def test_reading_only_a_shape_does_not_cut_a_partition():
    model = Model()
    hidden = model.op("dense", "x")
    made = model.cut(model.op("dense", model.op("shaped_like", hidden, model.op("size", hidden))))
    assert matmul_counts(made) == [2]
    assert not made.left


def test_nothing_passes_a_change_in_place():
    model = Model()
    before = model.op("dense", "x")
    model.op("negate_in_place", "x")
    assert matmul_counts(model.cut(model.op("add", before, model.op("dense", "x")))) == [1, 1]


def test_a_change_in_place_reaches_through_a_view():
    model = Model()
    y = model.op("dense", "x")
    model.op("negate_in_place", model.op("same", y))
    [partition] = model.cut(y).partitions
    assert list(partition.outputs) == [y]


@pytest.mark.parametrize("number", [np.inf, np.nan])
def test_a_weight_that_is_not_finite_costs_only_its_own_operation(number):
    model, x = Model(), "x"
    for _ in range(5):
        x = model.op("dense", x)
    broken = model.operations[2]
    model.arrays[broken.inputs[1]][0, 0] = number
    with np.errstate(invalid="ignore"):
        made = find_partitions(model.operations, [x], model)
    assert matmul_counts(made) == [2, 2] and list(made.left) == [broken]


def test_a_partition_that_cannot_be_lifted_is_left_with_the_cause():
    model = Model()
    y = model.op("dense", model.op("mix", model.op("dense", "x")))
    model.arrays[model.operations[0].inputs[1]][0, 0] = np.inf
    with np.errstate(invalid="ignore"):
        made = find_partitions(model.operations, [y], model)
    assert [step.outputs for step in made.steps[:2]] == [op.outputs for op in model.operations[:2]]
    assert "NaN or infinity" in made.left[model.operations[0]]
    assert matmul_counts(made) == [1]


def test_a_deep_chain_is_cut_into_equal_parts():
    model, x = Model(), "x"
    for _ in range(MOST_MATMULS_IN_A_CHAIN * 300):
        x = model.op("tanh", model.op("dense", x))
    assert matmul_counts(find_partitions(model.operations, [x], model)) == [MOST_MATMULS_IN_A_CHAIN] * 300


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.data())
def test_any_model_computes_the_same_once_it_is_cut(data):
    model, floats = Model(), ["x", "positions"]
    flags, sizes = [model.op("positive", "x")], [model.op("size", "x")]
    for _ in range(data.draw(st.integers(1, 25))):
        operator = data.draw(st.sampled_from([*sorted(OPERATORS.keys() - {"negate_in_place"}), "dense"]))
        kinds = {"add": [floats] * 2, "where": [flags, floats, floats], "shaped_like": [floats, sizes]}
        inputs = [data.draw(st.sampled_from(kind[::-1])) for kind in kinds.get(operator, [floats])]
        {"positive": flags, "size": sizes}.get(operator, floats).append(model.op(operator, *inputs))
    model.cut(floats[-1], *data.draw(st.lists(st.sampled_from(floats + flags + sizes), max_size=3)))
