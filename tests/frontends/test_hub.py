"""The real hub client against a stand-in for the hub, which records what is downloaded."""

import hashlib
import json
import shutil
from importlib import import_module

import huggingface_hub
import onnx
import pytest
from huggingface_hub import constants, errors
from huggingface_hub.utils._http import default_client_factory

import ffncc
from ffncc.cli import main
from ffncc.frontends.listing import list_blocks
from tests.onnxruntime.models import encoder
from tests.tiny_checkpoints import edit_json, write_checkpoint, write_embedder
from tests.tiny_models import make_model
from tests.tiny_text import LINES, write_tokenizer

http = import_module(errors.Response.__module__.partition(".")[0])
MODEL = "example/tiny"


class StandIn:
    def __init__(self):
        self.revisions, self.downloads, self.online, self.gated = {}, set(), True, False
        self.failures, self.pushes = {}, 0

    def __call__(self, request):
        if not self.online:
            raise http.ConnectError("no route")
        model, _, rest = request.url.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        commits = {key: hashlib.sha1(f"{key}{self.pushes}".encode()).hexdigest() for key in self.revisions}
        branch = next((key for key, commit in commits.items() if revision in (key, commit)), None)
        if name in self.failures:
            if self.failures[name] is None:
                raise http.ReadTimeout("")
            return http.Response(self.failures[name])
        if self.gated:
            return http.Response(401, headers={"X-Error-Code": "GatedRepo"})
        if model != MODEL or branch is None:
            return http.Response(
                404, headers={"X-Error-Code": "RevisionNotFound" if model == MODEL else "RepoNotFound"}
            )
        headers, path = {"X-Repo-Commit": commits[branch]}, self.revisions[branch] / name
        if not path.exists():
            return http.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        contents = path.read_bytes()
        headers["ETag"] = hashlib.sha256(contents).hexdigest()
        if request.method == "GET" and "range" not in request.headers and not name.endswith(".json"):
            self.downloads.add(name)
        return http.Response(200, headers=headers, content=contents)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    stand_in = StandIn()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("time.sleep", lambda _: None)  # The client waits between its retries.
    huggingface_hub.set_client_factory(lambda: http.Client(transport=http.MockTransport(stand_in)))
    yield stand_in
    huggingface_hub.set_client_factory(default_client_factory)


def first_matrix(graph):
    return graph.matmuls[0].w.values.tolist()


def test_only_the_layers_shards_are_downloaded_and_they_then_load_offline(hub, tiny, tmp_path):
    model, whole = tiny("llama")
    model.save_pretrained(folder := tmp_path / "main", max_shard_size="5KB")
    hub.revisions["main"] = folder
    shards = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    expected = first_matrix(ffncc.load(whole, 1))
    assert first_matrix(ffncc.load(MODEL, 1)) == expected
    assert hub.downloads == {
        shards[name] for name in shards if "layers.1.mlp" in name or "layers.1.post" in name
    }

    hub.online = False
    assert first_matrix(ffncc.load(MODEL, 1)) == expected
    with pytest.raises(ffncc.InputError, match=r"safetensors .* not in the hub's cache"):
        ffncc.load(MODEL, 0)
    (snapshot,) = (tmp_path / "cache").glob("*/snapshots/*")
    assert first_matrix(ffncc.load(snapshot, 1)) == expected


def test_a_revision_picks_its_own_weights(hub, tiny, tmp_path):
    make_model("bert", seed=7).save_pretrained(tmp_path / "v2")
    hub.revisions = {"main": tiny("bert")[1], "v2": tmp_path / "v2"}
    found = [first_matrix(ffncc.load(MODEL, 0, revision=revision)) for revision in (None, "v2")]
    assert found == [first_matrix(ffncc.load(folder, 0)) for folder in hub.revisions.values()]
    assert found[0] != found[1]
    with pytest.raises(ffncc.InputError, match="no revision 'v3'"):
        ffncc.load(MODEL, 0, revision="v3")


@pytest.mark.parametrize(("name", "blocks"), [("t5", 5), ("dinov2", 2), ("deepseek_v3", 2)])
def test_listing_and_a_missing_choice_download_no_weights(name, blocks, hub, tiny):
    hub.revisions["main"] = tiny(name)[1]
    assert len(list_blocks(MODEL)[0]) == blocks
    with pytest.raises(ffncc.InputError, match=r"choose a layer|set stack"):
        ffncc.load(MODEL)
    assert not hub.downloads


def test_listing_leaves_a_pickle_on_the_hub(hub, tiny, tmp_path):
    hub.revisions["main"] = folder = shutil.copytree(tiny("marian")[1], tmp_path / "main")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert len(list_blocks(MODEL)[0]) == 5
    assert not hub.downloads


def test_each_failure_of_the_hub_says_what_to_do(hub, tiny):
    hub.revisions["main"] = tiny("bert")[1]
    with pytest.raises(ffncc.InputError, match="example/other: is neither a folder here nor a model"):
        ffncc.load("example/other", 0)
    hub.gated = True
    with pytest.raises(ffncc.InputError, match="is gated"):
        ffncc.load(MODEL, 0)
    hub.gated, hub.online = False, False
    with pytest.raises(ffncc.InputError, match="could not be downloaded"):
        ffncc.load(MODEL, 0)
    hub.online = True
    list_blocks(MODEL)
    hub.online = False
    with pytest.raises(ffncc.InputError, match="in the cache, and asking the hub failed"):
        ffncc.load(MODEL, 0)


@pytest.mark.parametrize("status", [None, 401, 403, 429, 500])
def test_a_failure_is_not_taken_for_the_lack_of_an_adapter(status, hub, tiny):
    hub.revisions["main"], hub.failures["adapter_config.json"] = tiny("bert")[1], status
    with pytest.raises(ffncc.InputError, match=r"did not say whether it has adapter_config\.json"):
        ffncc.load(MODEL, 0)


def test_what_the_hub_said_once_holds_while_it_is_down(hub, tiny):
    hub.revisions["main"] = tiny("bert")[1]
    expected = first_matrix(ffncc.load(MODEL, 0))
    hub.failures = dict.fromkeys(("config.json", "adapter_config.json", "model.safetensors"), 503)
    assert first_matrix(ffncc.load(MODEL, 0)) == expected


def test_an_adapter_that_was_seen_is_refused_offline_too(hub, tiny, tmp_path):
    hub.revisions["main"] = folder = shutil.copytree(tiny("bert")[1], tmp_path / "main")
    (folder / "adapter_config.json").write_text("{}")
    huggingface_hub.hf_hub_download(MODEL, "model.safetensors")
    for hub.online in (True, False):
        with pytest.raises(ffncc.UnsupportedError, match="has an adapter"):
            ffncc.load(MODEL, 0)
    (folder / "config.json").unlink()
    hub.online, hub.pushes = True, 1
    with pytest.raises(ffncc.UnsupportedError, match="only an adapter"):
        ffncc.load(MODEL, 0)


@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_the_caches_branch_moves_only_to_a_commit_that_has_all_its_files(has_tokenizer, hub, tiny, tmp_path):
    hub.revisions["main"] = folder = shutil.copytree(tiny("bert")[1], tmp_path / "main")
    (folder / "tokenizer.json").write_text("{}")
    names = ["config.json", "model.safetensors", *["tokenizer.json"] * has_tokenizer]
    cached = [huggingface_hub.hf_hub_download(MODEL, name) for name in names]
    old = first_matrix(ffncc.load(folder, 0))
    make_model("bert", seed=7).save_pretrained(folder)
    hub.pushes, new = 1, first_matrix(ffncc.load(folder, 0))

    list_blocks(MODEL)
    assert [huggingface_hub.try_to_load_from_cache(MODEL, name) for name in names] == cached
    assert first_matrix(ffncc.load(MODEL, 0)) == new
    hub.online = False
    assert all(huggingface_hub.try_to_load_from_cache(MODEL, name) for name in names)
    assert first_matrix(ffncc.load(MODEL, 0)) == (old if has_tokenizer else new)


@pytest.mark.parametrize("verb", ["accelerate", "compile"])
def test_a_model_and_its_tokenizer_come_from_one_commit(verb, hub, tiny, tmp_path, monkeypatch):
    folder = hub.revisions["main"] = write_tokenizer(shutil.copytree(tiny("bert")[1], tmp_path / "main"))
    onnx.save(encoder(), folder / "model.onnx")
    (text := tmp_path / "text.txt").write_text("\n".join(LINES))
    answer, asked = StandIn.__call__, []

    def push_after_the_first_download(self, request):
        """`main` moves on to a commit of its own, and the first one stays."""
        revision, _, name = request.url.path.partition("/resolve/")[2].partition("/")
        asked.append(name)
        if revision == "main" and {"model.onnx", "model.safetensors", "tokenizer.json"} & set(asked[:-1]):
            self.revisions["next"] = folder
            request.url = request.url.copy_with(path=f"/{MODEL}/resolve/next/{name}")
        return answer(self, request)

    monkeypatch.setattr(StandIn, "__call__", push_after_the_first_download)
    options = ["-o", str(tmp_path / "fast")] if verb == "accelerate" else ["--layer=0", "--backend=numpy"]
    assert main([verb, MODEL, "--text", str(text), *options]) == 0
    [snapshot] = (tmp_path / "cache").glob("*/snapshots/*")
    assert (snapshot / "tokenizer.json").exists()


def test_a_whole_model_downloads_only_what_it_reads_and_then_loads_offline(hub, tmp_path):
    hub.revisions["main"] = folder = write_embedder(tmp_path / "main", dense=8)
    for unread in ("vocab.txt", "pytorch_model.bin", "model.onnx"):
        (folder / unread).write_text("unread")
    online = ffncc.load_model(MODEL)
    assert hub.downloads == {"model.safetensors", "2_Dense/model.safetensors"}
    assert (online.interface.source, online.interface.revision) == (MODEL, hashlib.sha1(b"main0").hexdigest())
    hub.online = False
    assert ffncc.load_model(MODEL).interface == online.interface


def test_a_whole_model_is_refused_before_its_weights_are_downloaded(hub, tmp_path):
    hub.revisions["main"] = folder = write_checkpoint(tmp_path / "main", "llama")
    edit_json(folder / "config.json", rope_scaling={"rope_type": "spiral"})
    with pytest.raises(ffncc.UnsupportedError, match="spiral"):
        ffncc.load_model(MODEL)
    assert not hub.downloads


def test_offline_a_cache_with_only_the_layers_is_not_taken_for_a_plain_encoder(hub, tmp_path):
    hub.revisions["main"] = write_embedder(tmp_path / "main", pooling="cls")
    hub.revisions["plain"] = write_checkpoint(tmp_path / "plain", "bert")
    ffncc.load(MODEL, layer=0)
    ffncc.load_model(MODEL, revision="plain")
    hub.online = False
    with pytest.raises(ffncc.InputError, match=r"modules\.json.*online"):
        ffncc.load_model(MODEL)
    assert ffncc.load_model(MODEL, revision="plain").interface.task == "embedder"
