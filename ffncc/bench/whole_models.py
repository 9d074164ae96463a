"""The PyTorch contenders of a whole-model race. Each lives in a worker of its own."""

import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from ffncc import cache
from ffncc.bench import whole_text
from ffncc.bench.stack import Setup
from ffncc.bench.whole import Workload
from ffncc.bench.whole_onnx import AXES, Export, Feeds
from ffncc.bench.worker_main import resident_bytes
from ffncc.ir import Array
from ffncc.support.errors import InputError, UnsupportedError
from ffncc.support.options import DEFAULT_TOLERANCE

_LONGEST = 128  # More tokens than this make a batch of sequences.
_SHORT_TOKENS, _SAMPLE_TOKENS = 16, 512


class _FinalStates(torch.nn.Module):
    """Wraps a model to take its inputs by position, and give only its final hidden states."""

    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.model(**dict(zip(self.names, tensors, strict=True))).last_hidden_state


def _tensors(feeds: Feeds) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array) for name, array in feeds.items()}


class Eager:
    """Runs a transformers model in eager PyTorch. It also makes the race's inputs and its ONNX export."""

    def __init__(self, workload: Workload, setup: Setup) -> None:
        torch.set_num_threads(setup.threads)
        torch.set_grad_enabled(False)
        self.workload = workload
        self.model = self._load()
        self.module = _FinalStates(self.model, list(self.sample)).eval()
        self.facts: dict[str, Any] = {"version": str(torch.__version__), "made_up": not self.tokenizer}
        heads = self.model.config.architectures or ()
        self.facts["can_generate"] = any(head.endswith(("ForCausalLM", "LMHeadModel")) for head in heads)

    def _load(self, **options: Any) -> Any:
        source, generates = self.workload.source, self.workload.generates
        maker = transformers.AutoModelForCausalLM if generates else transformers.AutoModel
        try:
            model = maker.from_pretrained(source, dtype=torch.float32, trust_remote_code=False, **options)
        except (OSError, ValueError) as error:
            raise InputError(
                f"{source}: --whole needs a transformers model's folder or hub id ({error})"
            ) from error
        model.config.use_cache = generates
        return model

    @cached_property
    def tokenizer(self) -> Any:
        """The model's tokenizer, or None if it has none and so gets random inputs."""
        with suppress(OSError, ValueError, AttributeError):
            if self.model.main_input_name == "input_ids":
                found = transformers.AutoTokenizer.from_pretrained(
                    self.workload.source, trust_remote_code=False
                )
                return found.backend_tokenizer if len(found) > len(found.all_special_ids) else None
        return None

    @cached_property
    def sample(self) -> Feeds:
        if self.tokenizer:
            batch = whole_text.sampled(self.tokenizer)
            return self._text(batch.ids, batch.mask)
        return self._made_up(_SAMPLE_TOKENS, seed=1)

    def feeds(self, tokens: int) -> Feeds:
        """Makes inputs of this many tokens, from other text than the sample's."""
        if not self.tokenizer:
            return self._made_up(tokens, seed=0)
        return self._text(whole_text.raced(self.tokenizer, *_shape(tokens)))

    def _text(self, ids: Array, mask: Array | None = None) -> Feeds:
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids) if mask is None else mask}
        if getattr(self.model.config, "type_vocab_size", 0) > 1:
            feeds["token_type_ids"] = np.zeros_like(ids)
        return feeds | ({"decoder_input_ids": ids} if self.model.config.is_encoder_decoder else {})

    def _made_up(self, tokens: int, seed: int) -> Feeds:
        config, rng = self.model.config, np.random.default_rng(seed)
        if self.model.main_input_name == "pixel_values":
            side = config.image_size
            images = max(1, tokens // (side // config.patch_size) ** 2)
            return {
                "pixel_values": rng.standard_normal((images, config.num_channels, side, side), np.float32)
            }
        if self.model.main_input_name != "input_ids" or not hasattr(config, "vocab_size"):
            raise UnsupportedError(
                f"{self.workload.source}: only a model of text alone or of images alone can race"
            )
        return self._text(rng.integers(config.vocab_size, size=_shape(tokens)))

    def run(self) -> Any:
        with torch.inference_mode():
            if not self.workload.generates:
                return self.module(*self.inputs.values())
            count = self.workload.tokens
            settings = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
            return self.model.generate(**self.inputs, use_cache=True, **settings)[0, -count:]

    def logits_for(self, ids: Array) -> Array:
        with torch.inference_mode():
            return np.asarray(self.model(torch.from_numpy(ids)).logits[0])

    def describe(self) -> dict[str, Any]:
        return self.facts

    def warm_up(self, feeds: Feeds) -> tuple[Array, dict[str, Any]]:
        self.inputs = _tensors(feeds)
        return self.run().numpy(), self.facts | {"shape": list(next(iter(feeds.values())).shape)}

    def export(self, folder: Path) -> Export:
        """Exports eager attention by tracing, the only form that ONNX Runtime's optimizer fuses."""
        names, config, path = list(self.sample), self.model.config, folder / "model.onnx"
        module = _FinalStates(self._load(attn_implementation="eager"), names).eval()
        axes = dict(enumerate(AXES[: 1 if "pixel_values" in names else 2]))
        inputs = tuple(tensor[:2] for tensor in _tensors(self.sample).values())
        torch.onnx.export(
            module,
            inputs,
            path,
            input_names=names,
            dynamic_axes=dict.fromkeys(names, axes),
            dynamo=False,
            opset_version=17,
        )
        return Export(path, config.model_type, config.num_attention_heads, config.hidden_size, self.sample)


def _shape(tokens: int) -> tuple[int, int]:
    return -(-tokens // _LONGEST), min(tokens, _LONGEST)


class TorchCompiled(Eager):
    """Runs the model under PyTorch's own compiler."""

    def __init__(self, workload: Workload, setup: Setup) -> None:
        super().__init__(workload, setup)
        self.plain = self.module

    def warm_up(self, feeds: Feeds) -> tuple[Array, dict[str, Any]]:
        from ffncc.bench.peers.pytorch import compiled

        torch.compiler.reset()  # It is built anew for each shape.
        self.module = compiled(self.plain)
        return super().warm_up(feeds)


class AcceleratedModule(Eager):
    """Runs the model after `ffncc.accelerate`, and records that call's time and memory."""

    def __init__(self, workload: Workload, setup: Setup) -> None:
        super().__init__(workload, setup)
        self.ffncc, self.facts["version"] = setup.import_ffncc()
        self.plan = cache.directory() / f"{'generation' if workload.generates else 'forward'}.ffnplan"
        short = self.feeds(_SHORT_TOKENS)
        self.warm_up(short)  # A mapped checkpoint is resident only once it has been read.
        before, start = resident_bytes(), time.perf_counter()
        self.accelerate(setup.options)
        self.facts["accelerate_seconds"] = time.perf_counter() - start
        self.warm_up(short)
        self.facts |= {"resident_bytes_before": before, "resident_bytes_after": resident_bytes()}
        self.finish(setup)

    def accelerate(self, options: dict[str, Any]) -> None:
        is_lossy = options.get("tolerance", DEFAULT_TOLERANCE) > DEFAULT_TOLERANCE
        self.ffncc.accelerate(self.model, **options | ({"sample": _tensors(self.sample)} if is_lossy else {}))

    def finish(self, setup: Setup) -> None:
        if not setup.checkout:
            with suppress(UnsupportedError):  # Only TVM's kernels can be saved.
                self.ffncc.save_plan(self.model, self.plan)


class AcceleratedAndCompiled(AcceleratedModule):
    """Runs the model from the subject's saved plan, under ffncc's `torch.compile` backend."""

    def accelerate(self, options: dict[str, Any]) -> None:
        self.ffncc.accelerate(self.model, plan=self.plan)

    def finish(self, setup: Setup) -> None:
        self.model.forward = torch.compile(self.model.forward, backend="ffncc")
