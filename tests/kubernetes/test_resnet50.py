"""The real CUDA image on a real node."""

import json
import subprocess

import pytest

from tests.kubernetes import images
from tests.kubernetes.namespace import eventually
from tests.support import REFERENCE, torchcrate_json

pytestmark = pytest.mark.cluster

FIRST_SCORE, NEXT_SCORE = REFERENCE["Egyptian cat"], 0.7841


def scores(outcomes):
    assert [outcome for outcome in outcomes if outcome["status"] != 200] == []
    return [outcome["predictions"][0]["score"] for outcome in outcomes]


def near(score):
    return pytest.approx(score, abs=0.005)


@pytest.fixture(scope="module")
def resnet50(registry, tmp_path_factory):
    folder = tmp_path_factory.mktemp("resnet50")
    pushed = torchcrate_json("push", *images.RESNET50, "--registry", registry, cwd=folder)
    return pushed | {"artifact": folder / pushed["artifact"]}


def test_the_pod_answers_and_an_update_loses_no_request(namespace, client, registry):
    on_cpu = ["--registry", registry, "--gpus", "0"]
    written = namespace.torchcrate("manifests", *images.RESNET50, *on_cpu).stdout
    deployed = json.loads(namespace.torchcrate("deploy", *images.RESNET50, *on_cpu, "--json").stdout)

    assert deployed["smoke"]["passed"]
    assert deployed["reference"].startswith(f"{registry}/resnet50@sha256:")
    assert deployed["reference"] in written
    [pod] = namespace.pods("resnet50")
    assert pod["status"]["containerStatuses"][0]["ready"]
    assert pod["status"]["containerStatuses"][0]["imageID"] == deployed["reference"]
    best = client.ask(namespace, "resnet50")["predictions"][:3]
    assert {found["label"]: found["score"] for found in best} == near(REFERENCE)

    with client.steady_requests(namespace, "resnet50") as outcomes:
        namespace.torchcrate("deploy", *images.NEXT_RESNET50, *on_cpu)
        namespace.kubectl("wait", "--for=delete", "--timeout=300s", f"pod/{pod['metadata']['name']}")
    answered = scores(outcomes)
    assert (answered[0], answered[-1]) == (near(FIRST_SCORE), near(NEXT_SCORE))
    assert all(score in (near(FIRST_SCORE), near(NEXT_SCORE)) for score in answered)


def test_changed_weights_never_turn_ready_and_the_old_version_answers_on(
    namespace, client, resnet50, tmp_path
):
    good = resnet50["reference"]
    changed = images.push_with_changed_weights(good, resnet50["artifact"], tmp_path)
    namespace.torchcrate("deploy", "--image", good, "--gpus", "0")
    [old] = namespace.pods("resnet50")
    client.ask(namespace, "resnet50")

    columns = '{.spec.containers[0].image} {.status.containerStatuses[0].ready}{"\\n"}'
    watch = namespace.command("get", "pods", "--watch", f"--output=jsonpath={columns}")
    with subprocess.Popen(watch, stdout=subprocess.PIPE, text=True) as watcher:
        try:
            with client.steady_requests(namespace, "resnet50") as outcomes:
                failed = namespace.torchcrate("deploy", "--image", changed, "--gpus", "0", status=1)
        finally:
            watcher.terminate()
        seen = watcher.stdout.read().splitlines()

    assert f"{changed} false" in seen
    assert f"{changed} true" not in seen
    assert "failed its self-check" in failed.stderr
    assert "differs from the stored one" in failed.stderr
    assert "previous version was restored and is ready" in failed.stderr
    assert failed.stdout == ""
    assert all(score == near(FIRST_SCORE) for score in scores(outcomes))
    assert (
        namespace.get("deployment", "resnet50")["spec"]["template"]["spec"]["containers"][0]["image"] == good
    )
    eventually(
        lambda: [pod["metadata"]["uid"] for pod in namespace.pods("resnet50")] == [old["metadata"]["uid"]]
    )


def test_no_node_has_a_free_gpu(namespace, resnet50):
    more_than_any_node = ["--gpus", "64", "--rollout-deadline", "5"]
    failed = namespace.torchcrate("deploy", "--image", resnet50["reference"], *more_than_any_node, status=1)
    assert "no node has a free GPU" in failed.stderr
    assert namespace.objects() == []


def test_a_gpu_pod_that_gets_no_device_says_so(namespace, client, resnet50, gpu_without_a_device):
    namespace.torchcrate("deploy", "--image", resnet50["reference"], "--gpus", "0")
    failed = namespace.torchcrate("deploy", "--image", resnet50["reference"], status=1)
    assert "downtime" in failed.stderr
    assert "the pod got no usable GPU" in failed.stderr
    assert "no NVIDIA driver is visible" in failed.stderr
    # Without surge the old pod had to go first, so going back means starting it again.
    assert "previous version was restored and is ready" in failed.stderr
    assert scores([client.ask(namespace, "resnet50")]) == [near(FIRST_SCORE)]
