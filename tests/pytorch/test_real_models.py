import runpy

import pytest
import torch
import transformers

import ffncc
from tests.pytorch.models import error, kinds

pytestmark = pytest.mark.hub
MINILM, SMOLLM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M"
TEXT = "translate English to German: The old bridge was closed for repairs, so we took the ferry."


@pytest.mark.parametrize(
    ("name", "maker", "blocks"),
    [
        (MINILM, "AutoModel", 6),
        ("google/vit-base-patch16-224", "AutoModelForImageClassification", 12),
        ("openai-community/gpt2", "AutoModelForCausalLM", 12),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM", 12),
        (SMOLLM, "AutoModelForCausalLM", 30),
    ],
)
def test_a_real_model_keeps_its_final_states_and_its_greedy_tokens(name, maker, blocks):
    model = getattr(transformers, maker).from_pretrained(name, dtype=torch.float32)
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))}
    else:
        inputs = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt")

    def answers():
        words = (
            model.generate(**inputs, max_new_tokens=8, do_sample=False).tolist()
            if model.can_generate()
            else None
        )
        if model.config.is_encoder_decoder:
            return model(
                **inputs, decoder_input_ids=torch.tensor(words), output_hidden_states=True
            ).decoder_hidden_states[-1], words
        return model.base_model(**inputs).last_hidden_state, words

    expected, expected_words = answers()
    ffncc.accelerate(model)
    states, words = answers()
    assert kinds(model).count("ffn") == blocks
    assert error(states, expected) < 1e-4
    assert words == expected_words


def example(name, pytestconfig):
    return runpy.run_path(pytestconfig.rootpath / "examples" / f"{name}.py")["main"]


def test_the_embedding_example_ranks_the_answer_first(pytestconfig, capsys):
    example("embed", pytestconfig)()
    assert "yeast" in capsys.readouterr().out.splitlines()[-3]


@pytest.fixture(scope="module")
def small_writer(tmp_path_factory):
    """SmolLM2's first layer and its tokenizer."""
    folder = tmp_path_factory.mktemp("writer")
    transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, num_hidden_layers=1).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(folder)
    return str(folder)


def test_the_generation_example_writes_what_the_plain_pipeline_does(small_writer, pytestconfig, capsys):
    example("generate", pytestconfig)(small_writer, TEXT)
    plain = transformers.pipeline("text-generation", small_writer, dtype=torch.float32)
    assert plain(TEXT, max_new_tokens=16, do_sample=False)[0]["generated_text"] in capsys.readouterr().out


def test_the_quality_example_finds_no_loss_at_the_default_tolerance(small_writer, pytestconfig, capsys):
    example("model_quality", pytestconfig)(
        ["--writer", small_writer, "--tolerances=1e-5", "--size=1", "--rounds=1"]
    )
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if "×" in line]
    _, cosines, plain, accelerated = (float(row[-1].strip(" |")) for row in rows)
    assert cosines > 0.999999
    assert accelerated == pytest.approx(plain, rel=1e-3)
