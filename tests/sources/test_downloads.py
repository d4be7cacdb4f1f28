"""Faults in a download, against a server on loopback that speaks as much of the hub's protocol as is used."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store
from safetensors.torch import save

from tests.models.tiny import classifier
from tests.sources.support import TINY, assert_same_weights, identity, loaded, notes, refusal
from torchcrate.builder import cache
from torchcrate.builder.errors import StepError
from torchcrate.builder.image.lockfile import Lock
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources import hub, identify
from torchcrate.builder.sources.from_torchvision import zoo
from torchcrate.builder.sources.from_torchvision.build import download
from torchcrate.builder.sources.loading import load
from torchcrate.builder.workflows.export import pinned_revisions

MODEL = f"{TINY}:classifier"
STATE = classifier(num_classes=2, seed=3).state_dict()
RECIPE = {
    "input_size": [3, 32, 32],
    "crop_pct": 0.8,
    "interpolation": "bicubic",
    "mean": [0.5] * 3,
    "std": [0.25] * 3,
}
FILES = {
    "model.safetensors": save(STATE),
    "config.json": json.dumps({"pretrained_cfg": RECIPE, "label_names": ["no", "yes"]}).encode(),
    "README.md": b"---\nlicense: mit\n---\n",
}
SHA256 = hashlib.sha256(FILES["model.safetensors"]).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests += 1
        server.agents.add(self.headers["User-Agent"])
        body = server.files.get(self.path.rpartition("/")[2])
        if self.path.startswith("/api/models/team/net"):
            body = json.dumps({"id": "team/net", "sha": server.commit}).encode()
        if self.path.startswith("/api/models/team/net/tree"):
            files = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in server.files]
            body = json.dumps(files).encode()
        self.send_response(200 if body else 404)
        self.send_header("X-Repo-Commit", server.commit)
        self.send_header("Content-Length", str(len(body or b"")))
        if body:
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
        else:
            self.send_header("X-Error-Code", "EntryNotFound" if "team/net" in self.path else "RepoNotFound")
        self.end_headers()
        if body and self.command == "GET":
            self.wfile.write(body[: server.cut_at])

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files, server.commit, server.cut_at, server.requests = dict(FILES), "a" * 40, None, 0
        server.agents = set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        # huggingface_hub reads HF_ENDPOINT and HF_HOME once, as it is imported.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def test_weights_come_with_their_recipe_labels_and_licence(server):
    model = loaded(MODEL, weights="hf:team/net")
    assert_same_weights(model.module, STATE)
    assert (model.weights.source, model.weights.licence) == (f"hf:team/net@{'a' * 40}", "MIT")
    assert (model.labels, model.recipe.resize, model.recipe.std) == (("no", "yes"), (40, 40), (0.25,) * 3)
    assert "assumed" not in notes(model)


def test_warm_caches_need_no_network(server):
    del server.files["README.md"], server.files["config.json"]
    first = loaded(MODEL, weights="hf:team/net")
    assert "assumed" in notes(first) and server.requests
    server.requests = 0
    assert loaded(MODEL, weights="hf:team/net").weights == first.weights
    assert server.requests == 0


def test_a_branch_stays_where_it_was_until_it_is_forgotten_or_pinned(server):
    first, timm_first = identity(MODEL, weights="hf:team/net"), identity("timm:resnet18")
    server.commit = "b" * 40
    assert (identity(MODEL, weights="hf:team/net"), identity("timm:resnet18")) == (first, timm_first)
    hub.forget_revisions()
    assert server.commit in identity(MODEL, weights="hf:team/net")["weights"]
    assert identity("timm:resnet18") != timm_first
    assert identify(ModelSettings(model=MODEL, weights="hf:team/net"), {"team/net": "a" * 40}) == first


def test_a_pin_does_not_override_another_revision(server):
    pinned = {"team/net": "b" * 40}
    for revision in ("v2", server.commit):
        assert "torchcrate lock --refresh" in refusal(hub.commit_of, "team/net", revision, pinned)
    server.commit = "b" * 40
    assert hub.commit_of("team/net", "v2", pinned) == server.commit
    server.requests = 0
    assert hub.commit_of("team/net", "v2", pinned) == server.commit and server.requests == 0


@pytest.mark.slow
def test_a_lock_file_holds_a_transformers_model_at_its_commit(server, tmp_path):
    from tests.sources import transformers_models as models

    def publish(commit, **config):
        folder = models.saved(lambda: models.vit(**config), tmp_path / commit[0])
        server.commit, server.files = commit, {file.name: file.read_bytes() for file in folder.iterdir()}
        hub.forget_revisions()

    settings, file = ModelSettings(model="hf:team/net"), tmp_path / "torchcrate.lock"
    publish("a" * 40, id2label={0: "old", 1: "older"})
    Lock(weights=hub.pin_of(load(settings, {}).weights.source)).write(file)
    assert pinned_revisions(file) == {"team/net": "a" * 40}
    publish("b" * 40, id2label={0: "new", 1: "newer"})
    assert load(settings, pinned_revisions(file)).labels == ("old", "older")
    assert load(settings, {}).labels == ("new", "newer")
    assert identify(settings, pinned_revisions(file)) != identify(settings, {})


def test_an_unknown_repository(server):
    assert "no such repository" in refusal(identity, MODEL, weights="hf:team/other")


@pytest.mark.slow
def test_a_download_cut_short(server):
    server.cut_at = 100
    assert "Cannot download team/net" in refusal(hub.fetch, "team/net", server.commit, kind=StepError)
    server.cut_at = None
    assert hub.fetch("team/net", server.commit).weights.read_bytes() == FILES["model.safetensors"]


def test_a_damaged_file_is_downloaded_again(server, said):
    hub.fetch("team/net", server.commit).weights.write_bytes(b"rotten")
    assert hub.fetch("team/net", server.commit).weights.read_bytes() == FILES["model.safetensors"]
    assert "damaged" in said.text


def test_the_shared_blob_store_is_no_damage_and_hides_none(server, said, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    weights, whole = hub.fetch("team/net", server.commit).weights, FILES["model.safetensors"]
    # What the library does after a download through Xet, whose hash is not the SHA-256.
    assert publish_blob_to_shared_store(
        blob_path=str(weights.resolve()),
        xet_hash="c" * 64,
        cache_dir=constants.HF_HUB_CACHE,
        expected_size=len(whole),
    )
    server.requests = 0
    assert hub.fetch("team/net", server.commit).weights.resolve().name == "c" * 64
    assert "damaged" not in said.text and server.requests == 0
    weights.chmod(0o600)
    weights.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    assert hub.fetch("team/net", server.commit).weights.read_bytes() == whole
    assert "damaged" in said.text


def test_damage_is_found_in_a_cache_without_links(server, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", True)
    hub.fetch("team/net", server.commit).weights.write_bytes(b"rotten")
    assert hub.fetch("team/net", server.commit).weights.read_bytes() == FILES["model.safetensors"]


def test_a_cache_that_was_filled_elsewhere_works_offline(server, said, monkeypatch):
    hub.fetch("team/net", server.commit)
    shutil.rmtree(cache.root())
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert hub.fetch("team/net", server.commit).weights.read_bytes() == FILES["model.safetensors"]
    assert "Cannot ask Hugging Face" in said.text


def test_no_telemetry_is_sent(server, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    # With telemetry on, the library would also fetch a list of tools to report.
    monkeypatch.setattr("huggingface_hub.utils._headers.detect_agent", lambda: "some-tool")
    loaded(MODEL, weights="hf:team/net")
    assert server.agents and not any("torch/" in agent or "agent/" in agent for agent in server.agents)
    assert constants.HF_HUB_DISABLE_TELEMETRY is False


def test_other_bytes_than_the_pinned_ones_are_refused(server):
    assert hub.fetch("team/net", server.commit, SHA256).licence == "MIT"
    assert "SHA-256" in refusal(hub.fetch, "team/net", server.commit, "0" * 64, kind=StepError)


def test_a_torchvision_download_cut_short(server):
    published, url = zoo.Published(f"net-{SHA256[:8]}.pth", 224), f"{server.url}/model.safetensors"
    server.cut_at = 100
    message = refusal(download, url, published, kind=StepError)
    assert "cut short" in message and "WEIGHTS=none" in message
    assert list(published.path.parent.iterdir()) == []
    server.cut_at = None
    download(url, published)
    assert published.path.read_bytes() == FILES["model.safetensors"]
