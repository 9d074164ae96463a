"""What a tolerance buys and costs in a whole model: speed beside embedding cosine and perplexity.

The text is Python's own reference manual. Plans are made on some of it, and judged on the rest.
"""

import argparse
import copy
import random
import statistics
import time
from pydoc_data.topics import topics

import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForCausalLM, AutoTokenizer

import ffncc
from ffncc.bench.table import Table


def paragraphs():
    texts = {" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")}
    prose = sorted(text for text in texts if 200 < len(text) < 500 and text.endswith("."))
    random.Random(0).shuffle(prose)
    return prose


def variants(model, tolerances, sample):
    models = {"PyTorch eager": model}
    for tolerance in tolerances:
        models[f"{tolerance:g}"] = ffncc.accelerate(copy.deepcopy(model), tolerance=tolerance, sample=sample)
    return models


def speeds(models, work, amount, rounds):
    """The models take turns, so that a slow spell of the machine falls on all of them."""
    seconds = {name: [] for name in models}
    for _ in range(rounds):
        for name, model in models.items():
            start = time.perf_counter()
            work(model)
            seconds[name].append(time.perf_counter() - start)
    rates = {name: amount / statistics.median(times) for name, times in seconds.items()}
    return {name: [f"{rate:.1f}", f"{rate / rates['PyTorch eager']:.2f}×"] for name, rate in rates.items()}


def embeddings(name, tolerances, size, rounds):
    texts = paragraphs()
    sample, unseen = texts[:8], texts[8 : 8 + 8 * size]
    models = variants(SentenceTransformer(name, device="cpu").eval(), tolerances, lambda m: m.encode(sample))
    vectors = {key: model.encode(unseen, convert_to_tensor=True).double() for key, model in models.items()}
    rows = []
    for key, speed in speeds(models, lambda model: model.encode(unseen), len(unseen), rounds).items():
        cosines = torch.cosine_similarity(vectors[key], vectors["PyTorch eager"])
        rows.append([key, *speed, f"{cosines.mean():.6f}", f"{cosines.min():.6f}"])
    header = ["tolerance", "texts/s", "speed", "mean cosine", "least cosine"]
    return Table(f"{name}, {len(unseen)} paragraphs", header, rows)


def language(name, tolerances, size, rounds):
    ids = AutoTokenizer.from_pretrained(name)("\n\n".join(paragraphs()[: 8 + 4 * size])).input_ids
    sequences = torch.tensor(ids[: 128 * (2 + size)]).view(-1, 128)
    sample, unseen = sequences[:2], sequences[2:]
    models = variants(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), tolerances, sample)
    perplexities = {key: model(unseen, labels=unseen).loss.exp() for key, model in models.items()}
    prompt, count = unseen[:1, :16], 4 * size

    def generate(model):
        limits = {"min_new_tokens": count, "max_new_tokens": count}
        model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **limits)

    rows = [
        [key, *speed, f"{perplexities[key]:.3f}"]
        for key, speed in speeds(models, generate, count, rounds).items()
    ]
    return Table(f"{name}, {unseen.numel()} tokens", ["tolerance", "tokens/s", "speed", "perplexity"], rows)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2", help="or none")
    parser.add_argument("--writer", default="HuggingFaceTB/SmolLM2-135M", help="or none")
    parser.add_argument("--tolerances", type=float, nargs="+", default=[1e-5, 0.02, 0.1])
    parser.add_argument("--size", type=int, default=8, help="scales the amount of text")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args(arguments)
    for study, name in ((embeddings, given.embedder), (language, given.writer)):
        if name != "none":
            with torch.no_grad():
                print(study(name, given.tolerances, given.size, given.rounds).markdown())


if __name__ == "__main__":
    main()
