"""llama.cpp and its forks, through their own programs: their libraries differ from build to build."""

import json
import os
import re
import struct
import subprocess
import tempfile
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ffncc.ir import Array
from ffncc.support.errors import Error, InputError, UnsupportedError

Flags = Mapping[str, int | str]
Switches = Mapping[str, tuple[int | str, int | str]]

_PROGRAMS = ("llama-bench", "llama-perplexity", "llama-quantize")
# The switches that are tried both ways where a build has them, the likelier value first.
_SWITCHES: Switches = {
    "-fa": (1, 0),  # flash attention
    "-rtr": (1, 0),  # repacking the weights at load
    "-mqkv": (0, 1),  # one matrix for q, k and v
    "-lm": ("none", "auto"),  # reading the weights, or mapping their file
    "-ctk": ("f16", "q8_0"),  # the cached keys' format
}
# With this tunable a build's weights lie in huge pages, as ffncc's do, and it generates up to a fifth faster.
_HUGE_PAGES = "glibc.malloc.hugetlb=1"
_LOG_RANGE, _LOG_STEPS = 24, 65535  # of a row in llama-perplexity's file of log-probabilities


class LlamaBuild:
    """One build, by the folder of its programs or one that holds that as `bin` or `build/bin`."""

    def __init__(self, path: Path, threads: int) -> None:
        self.threads, root = threads, path.expanduser().resolve()
        folders = (root.parent,) if root.is_file() else (root, root / "bin", root / "build" / "bin")
        whole = (folder for folder in folders if all((folder / name).is_file() for name in _PROGRAMS))
        if not (folder := next(whole, None)):
            raise InputError(f"{path}: give --llama-cpp a folder that has {', '.join(_PROGRAMS)}")
        self.folder: Path = folder
        self.version = str(folder)

    def _run(self, program: str, *arguments: object, check: bool = True) -> subprocess.CompletedProcess[str]:
        words = (each.absolute() if isinstance(each, Path) else each for each in arguments)
        command = [str(self.folder / program), *map(str, words)]
        environment = {**os.environ, "GLIBC_TUNABLES": f"{_HUGE_PAGES}:{os.getenv('GLIBC_TUNABLES', '')}"}
        with tempfile.TemporaryDirectory() as folder:  # Some builds leave a log where they run.
            done = subprocess.run(
                command,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                cwd=folder,
                env=environment,
                check=False,
            )
        if check and done.returncode:
            last_words = done.stderr.strip().rpartition("\n")[2]
            raise Error(f"{program} ended with status {done.returncode}. {last_words}")
        return done

    @cached_property
    def _options(self) -> set[str]:
        return set(re.findall(r"^\s+(-\w+)", self._run("llama-bench", "--help", check=False).stdout, re.M))

    @property
    def switches(self) -> Switches:
        return {name: values for name, values in _SWITCHES.items() if name in self._options}

    def quantize(self, exact: Path, path: Path) -> None:
        self._run("llama-quantize", exact, path, "Q8_0", self.threads)

    def time(self, model: Path, flags: Flags, prompt: int, count: int, passes: int) -> list[float]:
        """Each pass's seconds for a token: of `count` generated after the prompt, or if 0 of the prompt."""
        if not count:
            test = ["-p", prompt, "-n", 0]
        elif "-d" in self._options:
            test = ["-p", 0, "-n", count, "-d", prompt]
        else:
            test = ["-p", 0, "-n", 0, "-gp", f"{prompt},{count}"]
        switches = [word for flag in flags.items() for word in flag]
        done = self._run(
            "llama-bench", "-m", model, "-t", self.threads, "-r", passes, "-o", "json", *test, *switches
        )
        # Some builds print other lines around and within the JSON.
        if not (samples := re.search(r'"samples_ns":\s*(\[.*?\])', done.stdout, re.S)):
            raise Error("llama-bench printed no times")
        return [ns / 1e9 / (count or prompt) for ns in json.loads(samples[1])]

    def divergence(
        self, model: Path, flags: Flags, base: Path, shape: tuple[int, ...]
    ) -> tuple[float, float]:
        """The mean KL and the top-1 agreement with a `write_base` file of such ids, a token at a time."""
        sequences, length = shape
        switches = [word for flag in flags.items() for word in _spelled_for_perplexity(*flag)]
        sizes = ["-c", length, "-b", length, "-ub", 1, "-t", self.threads]
        switches.append("--no-warmup")  # It would need a tokenizer's special tokens.
        files = ["-m", model, "--kl-divergence-base", base]
        done = self._run("llama-perplexity", "--kl-divergence", *files, *sizes, *switches)
        # Each sequence's row has the means so far.
        if not (row := re.search(rf"^ *{sequences} +(.*±.*%.*%)", done.stdout, re.M)):
            raise Error("llama-perplexity printed no KL")
        _, _, kl, _, top1 = map(float, re.findall(r"(\S+) ±", row[1]))
        return kl, top1 / 100


def _spelled_for_perplexity(name: str, value: int | str) -> list[str]:
    if name == "-fa":
        return [name, "on" if value else "off"]
    if isinstance(value, str):
        return [name, value]
    return [name] if value else []


def judged_positions(length: int) -> slice:
    """The tokens of a sequence after which llama-perplexity compares predictions."""
    return slice(length // 2, length - 1)


def write_base(ids: Array, logits: Array, path: Path) -> None:
    """Writes llama-perplexity's file of texts and their right predictions, at `judged_positions`.

    A spare sequence comes last, because some builds exit before they have printed their last lines.
    """
    ids, logits = (np.concatenate([each, each[:1]]) for each in (ids, logits))
    (sequences, length), words = ids.shape, logits.shape[-1]
    with path.open("wb") as file:
        file.write(b"_logits_" + struct.pack("3i", length, words, sequences) + ids.astype(np.int32).tobytes())
        for row in logits.reshape(-1, words):
            shifted = row.astype(np.float64) - row.max()
            least = max(shifted.min(), -_LOG_RANGE)
            steps = np.rint((1 - shifted.clip(least) / least) * _LOG_STEPS).astype(np.uint16)
            file.write(struct.pack("2f", -least / _LOG_STEPS, least - np.log(np.exp(shifted).sum())))
            file.write(np.pad(steps, (0, words % 2)).tobytes())


def write_gguf(model: Any, path: Path) -> None:
    """Writes a transformers model in float32, with no tokenizer."""
    import gguf

    config = model.config
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise UnsupportedError("only a LLaMA with plain rotary embeddings is converted for it")
    writer, head = gguf.GGUFWriter(path, "llama"), config.head_dim
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_rope_dimension_count(head)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        values = parameter.detach().numpy()
        if "q_proj" in name or "k_proj" in name:  # It rotates neighbouring channels, and not a head's halves.
            values = values.reshape(-1, 2, head // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        writer.add_tensor(str(names.get_name(name, (".weight", ".bias"))), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
