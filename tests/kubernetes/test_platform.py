"""What a platform team sets, and what it does to running pods, on a real node."""

import json
from pathlib import Path

import pytest

from tests.kubernetes import images
from tests.kubernetes.namespace import eventually
from tests.support import REPOSITORY

pytestmark = pytest.mark.cluster

PATCHES = REPOSITORY / "examples/patches"
GRPC_CLIENT = Path(__file__).with_name("grpc_client.py")
TEXT = "$(TORCHCRATE_DEVICE), $$ and $"


def added(namespace):
    return sorted(namespace.kubectl("get", "ingresses,serviceaccounts", "--output=name").split())


def test_no_request_is_lost_when_a_pod_is_deleted_and_an_update_rolls(namespace, client, tiny):
    def pods():
        return {pod["metadata"]["name"] for pod in namespace.pods("tiny")}

    base = ["--image", tiny, "--replicas", "2"]
    # With workers, as beside a GPU. test_resnet50.py stops a single process.
    namespace.torchcrate("deploy", *base, "--server-env", "TORCHCRATE_WORKERS=2")
    expected, first = client.ask(namespace, "tiny"), pods()

    with client.steady_requests(namespace, "tiny") as outcomes:
        namespace.kubectl("delete", "pod", min(first))
        namespace.kubectl("rollout", "status", "deployment/tiny", "--timeout=300s")
        second = pods()
        namespace.torchcrate("deploy", *base, "--server-env", "TORCHCRATE_PORT=9000")
        eventually(lambda: not pods() & second)

    assert len(second) == len(pods()) == 2 and first & second == {max(first)}
    assert expected["status"] == 200 and len(outcomes) > 100
    assert [outcome for outcome in outcomes if outcome != expected] == []


def test_variables_grpc_and_patches_come_and_go(namespace, client, tiny):
    base = ["--image", tiny]
    patches = ["--kube-patch", f"{PATCHES}/service-account.yaml,{PATCHES}/ingress.yaml"]
    variables = ["--server-env", f"TORCHCRATE_GRPC_PORT=9001,TORCHCRATE_SERVED_NAME=cats,GREETING={TEXT}"]
    scaling = ["--max-replicas", "2", "--autoscale-queue", "8"]
    namespace.torchcrate("deploy", *base, *patches, *variables, *scaling, "--grpc")
    everything = ["ingress.networking.k8s.io/tiny", "serviceaccount/default", "serviceaccount/tiny"]
    assert added(namespace) == everything
    [pod] = namespace.pods("tiny")
    assert pod["spec"]["serviceAccountName"] == "tiny"
    assert namespace.kubectl("exec", pod["metadata"]["name"], "--", "printenv", "GREETING") == f"{TEXT}\n"

    over_http = client.ask(namespace, "tiny")["predictions"]
    address = f"{namespace.get('service', 'tiny')['spec']['clusterIP']}:8081"
    over_grpc = client.kubectl(
        "exec", "client", "--", "python3", "-c", GRPC_CLIENT.read_text(), address, "cats"
    )
    assert json.loads(over_grpc)["predictions"] == over_http

    never = ["--node-selector", "pool=absent", "--rollout-deadline", "1"]
    assert "restored and is ready" in namespace.torchcrate("deploy", *base, *never, status=1).stderr
    assert added(namespace) == everything

    namespace.torchcrate("deploy", *base)
    assert added(namespace) == ["serviceaccount/default"]
    assert "serviceAccountName" not in namespace.get("deployment", "tiny")["spec"]["template"]["spec"]

    ingress = ["--kube-patch", PATCHES / "ingress.yaml"]
    namespace.torchcrate("deploy", *base, *ingress, *never, status=1)
    assert added(namespace) == ["serviceaccount/default"]

    namespace.kubectl(
        "apply", "--filename=-", stdin=namespace.torchcrate("manifests", *base, *ingress).stdout
    )
    assert "ingress/tiny" in namespace.torchcrate("undeploy", "--name", "tiny").stdout
    assert (namespace.objects(), added(namespace)) == ([], ["serviceaccount/default"])


def test_what_a_patch_cannot_add_is_refused_before_the_build(namespace, registry):
    namespace.kubectl("create", "serviceaccount", "tiny")
    for document, problem in [
        ("apiVersion: v1, kind: ServiceAccount", "did not make serviceaccount/tiny"),
        ("apiVersion: absent.example.com/v1, kind: Monitor", "has no such kind"),
        ("apiVersion: scheduling.k8s.io/v1, kind: PriorityClass", "belongs to the whole cluster"),
    ]:
        (file := namespace.folder / "patch.yaml").write_text(f"{{{document}, metadata: {{name: tiny}}}}")
        settings = [*images.TINY, "--registry", registry, "--kube-patch", file]
        assert problem in namespace.torchcrate("deploy", *settings, status=2).stderr
        assert list(namespace.folder.iterdir()) == [file]
