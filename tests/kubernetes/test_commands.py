"""What the commands do with no cluster, engine or registry."""

import json
import socket

import pytest
import yaml

from tests.kubernetes import images
from tests.kubernetes.workloads import IMAGE, RESNET50
from tests.support import torchcrate
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.image.metadata import MODEL_LABEL
from torchcrate.builder.kubernetes.kubectl import Cluster
from torchcrate.builder.settings.resolve import from_keywords
from torchcrate.builder.workflows import deploy


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({}, "Neither MODEL nor IMAGE"),
        ({"model": "resnet50"}, "REGISTRY is not set"),
        ({"model": "resnet50", "registry": "team", "device": "cpu", "gpus": 1}, "GPUS=1"),
    ],
)
def test_what_cannot_work_is_refused_before_the_build(settings, problem):
    with pytest.raises(InputError, match=problem):
        deploy.resolve(from_keywords(settings))


def test_the_name_needs_no_build():
    assert deploy.name_of(from_keywords({"model": "ViT_B_16"})) == "vit-b-16"
    assert deploy.name_of(from_keywords({"name": "birds", "image": "absent:1"})) == "birds"
    with pytest.raises(InputError, match="None of MODEL, NAME and IMAGE"):
        deploy.name_of(from_keywords({}))


@pytest.mark.parametrize(
    ("given", "used"), [("team/resnet50:v1", f"team/resnet50@{IMAGE.digest}"), ("resnet50:v1", "resnet50:v1")]
)
def test_a_tag_on_docker_hub_is_pinned_and_a_bare_name_is_not(monkeypatch, given, used):
    monkeypatch.setattr(deploy.inspection, "find_digest", lambda *_: IMAGE.digest)
    monkeypatch.setattr(deploy.inspection, "find_labels", lambda *_: {MODEL_LABEL: RESNET50.to_label()})
    workload, _ = deploy.resolve(from_keywords({"image": given}))
    assert str(workload.image) == used and workload.weights_known


def test_a_missing_kubectl_has_a_remedy(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(StepError, match="kubectl is not on PATH"):
        Cluster.choose()


@pytest.mark.cluster
def test_the_context_and_namespace_are_kubectls(monkeypatch, tmp_path):
    contexts = [{"name": "staging", "context": {"namespace": "vision"}}, {"name": "live", "context": {}}]
    config = {"apiVersion": "v1", "kind": "Config", "contexts": contexts, "current-context": "staging"}
    monkeypatch.setenv("KUBECONFIG", str(file := tmp_path / "kubeconfig"))
    with pytest.raises(InputError, match="no current context"):
        Cluster.choose()
    file.write_text(json.dumps(config))
    assert Cluster.choose() == Cluster("staging", "vision")
    assert Cluster.choose(namespace="other") == Cluster("staging", "other")
    assert Cluster.choose(context="live") == Cluster("live", "default")
    with pytest.raises(InputError, match="Did you mean staging"):
        Cluster.choose(context="stageing")


@pytest.mark.slow
def test_an_image_and_a_model_need_no_engine_and_no_registry(tmp_path):
    offline = {"DOCKER_HOST": f"unix://{tmp_path}/none", "TORCHCRATE_CACHE": tmp_path / "cache"}
    with socket.create_server(("127.0.0.1", 0)) as registry:
        image = f"127.0.0.1:{registry.getsockname()[1]}/team/tiny:v1"
        first, again = (
            torchcrate("manifests", *images.TINY, "--image", image, cwd=tmp_path, env=offline)
            for _ in range(2)
        )
        registry.setblocking(False)
        with pytest.raises(BlockingIOError):
            registry.accept()
    assert first.stdout == again.stdout
    assert "no digest" in first.stderr
    assert "torchcrate.dev/weights" not in first.stdout
    deployment, service = yaml.safe_load_all(first.stdout)
    assert deployment["spec"]["template"]["spec"]["containers"][0]["image"] == image
    assert service["metadata"]["name"] == "tiny"
