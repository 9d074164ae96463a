"""Rank sentences by their likeness to a question, with an accelerated sentence-transformers model.

python examples/embed.py [MODEL]
"""

import sys

from sentence_transformers import SentenceTransformer

import ffncc

QUESTION = "How do I make bread rise?"
SENTENCES = [
    "The night train to the coast leaves at ten.",
    "Leave the dough somewhere warm until the yeast has doubled it.",
    "A matrix product is a grid of dot products.",
]


def main(name="sentence-transformers/all-MiniLM-L6-v2"):
    model = ffncc.accelerate(SentenceTransformer(name, device="cpu").eval())
    print(model.ffncc_report)
    scores = model.similarity(model.encode([QUESTION]), model.encode(SENTENCES))[0].tolist()
    print(f"\n{QUESTION}")
    for score, sentence in sorted(zip(scores, SENTENCES, strict=True), reverse=True):
        print(f"{score:6.3f}  {sentence}")


if __name__ == "__main__":
    main(*sys.argv[1:])
