"""llama.cpp as a peer in generation. It needs `llama-quantize` on the PATH, and its libraries beside that."""

import ctypes
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers

from ffncc.bench.stack import Setup
from ffncc.bench.whole import Workload
from ffncc.ir import Array
from ffncc.support.errors import UnsupportedError

_POINTER, _INT = ctypes.c_void_p, ctypes.c_int32


class _Defaults(ctypes.Structure):
    """An opaque buffer for a model's or a context's default settings, which go back unchanged."""

    _fields_ = (("words", ctypes.c_uint64 * 128),)


class _Batch(ctypes.Structure):
    _fields_ = (("count", _INT), ("arrays", _POINTER * 6))


# Each function's result, and then its arguments.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "llama_backend_init": (None,),
    "llama_model_default_params": (_Defaults,),
    "llama_context_default_params": (_Defaults,),
    "llama_model_load_from_file": (_POINTER, ctypes.c_char_p, _Defaults),
    "llama_init_from_model": (_POINTER, _POINTER, _Defaults),
    "llama_set_n_threads": (None, _POINTER, _INT, _INT),
    "llama_get_memory": (_POINTER, _POINTER),
    "llama_memory_seq_rm": (ctypes.c_bool, _POINTER, _INT, _INT, _INT),
    "llama_batch_get_one": (_Batch, _POINTER, _INT),
    "llama_decode": (_INT, _POINTER, _Batch),
    "llama_get_logits_ith": (ctypes.POINTER(ctypes.c_float), _POINTER, _INT),
}


class LlamaCpp:
    """Generates with llama.cpp in Q8_0, from token ids and with no sampler.

    Its prompt is read only once, outside the time, since some builds do that through a slow BLAS.
    """

    def __init__(self, workload: Workload, setup: Setup) -> None:
        if not (program := shutil.which("llama-quantize")):
            raise UnsupportedError("llama-quantize is not on the PATH; conda-forge's llama.cpp has it")
        self.library = library = _library(Path(program).resolve().parent)
        model = transformers.AutoModelForCausalLM.from_pretrained(workload.source, dtype=torch.float32)
        self.count, self.vocabulary = workload.tokens, model.config.vocab_size
        with tempfile.TemporaryDirectory() as folder:
            exact, rounded = Path(folder, "f32.gguf"), Path(folder, "q8_0.gguf")
            _write_gguf(model, exact)
            subprocess.run([program, exact, rounded, "Q8_0"], check=True, capture_output=True)
            loaded = library.llama_model_load_from_file(bytes(rounded), library.llama_model_default_params())
        self.context = loaded and library.llama_init_from_model(
            loaded, library.llama_context_default_params()
        )
        if not self.context:
            raise UnsupportedError("llama.cpp cannot load this model")
        library.llama_set_n_threads(self.context, setup.threads, setup.threads)

    def _keep(self, tokens: int) -> None:
        self.library.llama_memory_seq_rm(self.library.llama_get_memory(self.context), 0, tokens, -1)

    def _logits(self, ids: Any) -> Array:
        """Feeds more tokens, and gives the next one's logits in the library's own array."""
        tokens = np.array(ids, np.int32, ndmin=1)
        batch = self.library.llama_batch_get_one(tokens.ctypes.data, len(tokens))
        if self.library.llama_decode(self.context, batch):
            raise UnsupportedError("llama.cpp failed to decode")
        return np.ctypeslib.as_array(self.library.llama_get_logits_ith(self.context, -1), (self.vocabulary,))

    def run(self) -> Array:
        self._keep(len(self.prompt) - 1)
        made = [self._logits(self.prompt[-1]).argmax()]
        while len(made) < self.count:
            made.append(self._logits(made[-1]).argmax())
        return np.array(made)

    def logits_for(self, ids: Array) -> Array:
        self._keep(0)
        logits = np.stack([self._logits(token).copy() for token in ids[0]])
        self._read_prompt()
        return logits

    def _read_prompt(self) -> None:
        self._keep(0)
        self._logits(self.prompt)

    def warm_up(self, feeds: dict[str, Array]) -> tuple[Array, dict[str, Any]]:
        self.prompt = feeds["input_ids"][0]
        self._read_prompt()
        return self.run(), {"version": "Q8_0"}


def _library(programs: Path) -> ctypes.CDLL:
    places = (folder / "libllama.so" for folder in (programs, programs.parent / "lib"))
    if not (path := next(filter(Path.exists, places), None)):
        raise UnsupportedError(f"there is no libllama.so beside {programs}")
    library = ctypes.CDLL(str(path))
    for name, (result, *arguments) in _FUNCTIONS.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    library.llama_backend_init()
    return library


def _write_gguf(model: Any, path: Path) -> None:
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
