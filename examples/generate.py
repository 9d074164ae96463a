"""Continue a prompt with an accelerated language model.

python examples/generate.py [MODEL [PROMPT]]
"""

import sys

import torch
from transformers import pipeline

import ffncc


def main(name="HuggingFaceTB/SmolLM2-135M", prompt="A compiler is a program that"):
    writer = pipeline("text-generation", name, dtype=torch.float32)
    ffncc.accelerate(writer.model)
    print(writer.model.ffncc_report, end="\n\n")
    print(writer(prompt, max_new_tokens=16, do_sample=False)[0]["generated_text"])


if __name__ == "__main__":
    main(*sys.argv[1:])
