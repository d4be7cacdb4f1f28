"""`deploy` and `undeploy` on a real node, with a small image."""

import base64
import json

import pytest

from tests.kubernetes import images
from tests.kubernetes.namespace import eventually
from tests.kubernetes.workloads import AMBIGUOUS, EVERY_OPTION, workload
from tests.registry.servers import PASSWORD, USER, docker_registry
from tests.support import torchcrate
from torchcrate.builder.image.engine.docker_api import connect
from torchcrate.builder.kubernetes import manifests
from torchcrate.builder.kubernetes.names import object_name
from torchcrate.builder.kubernetes.yaml_text import to_yaml

pytestmark = pytest.mark.cluster

MADE = ["deployment.apps/tiny", "service/tiny"]


def specs(namespace):
    return {item["kind"]: item["spec"] for item in namespace.get("deployments,services,hpa,pdb")["items"]}


def test_the_api_server_takes_every_option_and_reads_text_as_text(namespace):
    selector = {f"key{number}": word for number, word in enumerate(AMBIGUOUS)} | {"y": "n", "1e3": "0o7"}
    options = EVERY_OPTION | {"namespace": namespace.name, "node_selector": selector, "pull_secret": "1e3"}
    names = [object_name(name) for name in ("y", "null", "3D_net.v2", "猫" * 99, "a" * 99, "kubernetes")]
    text = to_yaml(item for name in names for item in manifests.objects(workload(name=name, **options)))
    read = json.loads(namespace.kubectl("apply", "--dry-run=server", "-f", "-", "-o", "json", stdin=text))[
        "items"
    ]
    deployments = [item for item in read if item["kind"] == "Deployment"]
    assert [item["metadata"]["name"] for item in deployments] == names
    assert deployments[0]["spec"]["template"]["spec"]["nodeSelector"] == selector


def test_manifests_push_nothing_and_apply_once_pushed(namespace, client, registry):
    settings = [*images.TINY, "--registry", f"{registry}/gitops"]
    written = namespace.torchcrate("manifests", *settings, "--json")
    told = json.loads(written.stdout)
    try:
        assert "Nothing was pushed" in written.stderr
        if registry.startswith("127.0.0.1:"):
            assert "has no image" in torchcrate("inspect", told["reference"], status=2).stderr
        text = namespace.torchcrate("manifests", *settings).stdout
        assert torchcrate("push", *settings, cwd=namespace.folder).stdout.strip() == told["reference"]
    finally:
        connect().client.images.remove(told["image"], noprune=True)
    # By the model or by the pushed tag's labels, the bytes are the same.
    assert namespace.torchcrate("manifests", "--image", told["image"]).stdout == text
    namespace.kubectl("apply", "--filename=-", stdin=text)
    namespace.kubectl("rollout", "status", "deployment/tiny", "--timeout=300s")
    assert client.ask(namespace, "tiny")["status"] == 200


def test_options_come_and_go_and_undeploy_leaves_what_is_not_ours(namespace, client, tiny):
    namespace.kubectl("create", "secret", "generic", "api", "--from-literal=token=sesame\n")
    namespace.kubectl("create", "service", "clusterip", "neighbour", "--tcp=80")
    base = ["--image", tiny, "--token-secret", "api"]
    first = namespace.torchcrate("deploy", *base, "--replicas", "2")
    where = f"namespace {namespace.name} of context {namespace.context}"
    assert first.stdout == f"tiny is ready in {where}: 2 pods of {tiny}\n"
    assert client.ask(namespace, "tiny")["status"] == 401
    assert client.ask(namespace, "tiny", "sesame")["status"] == 200
    pods = {pod["metadata"]["uid"] for pod in namespace.pods("tiny")}

    namespace.torchcrate("deploy", *base, "--replicas", "2", "--max-replicas", "3", "--disruption-budget")
    assert set(specs(namespace)) == {
        "Deployment",
        "Service",
        "HorizontalPodAutoscaler",
        "PodDisruptionBudget",
    }
    assert {pod["metadata"]["uid"] for pod in namespace.pods("tiny")} == pods
    eventually(lambda: namespace.get("pdb", "tiny")["status"]["disruptionsAllowed"] == 1)

    before = specs(namespace)
    failed = namespace.torchcrate("deploy", *base, "--memory", "24Mi", status=1)
    assert "ran out of memory (its limit is 24Mi)" in failed.stderr
    assert specs(namespace) == before

    namespace.torchcrate("deploy", *base)
    assert namespace.objects() == sorted([*MADE, "service/neighbour"])
    assert specs(namespace)["Deployment"]["replicas"] == 1

    namespace.kubectl("create", "pdb", "tiny", "--selector=app=other", "--min-available=1")
    removed = namespace.torchcrate(
        "undeploy", *images.TINY, env={"DOCKER_HOST": f"unix://{namespace.folder}/none"}
    )
    assert removed.stdout == f"Removed deployment/tiny, service/tiny from {where}\n"
    assert namespace.objects() == ["poddisruptionbudget.policy/tiny", "service/neighbour"]
    assert namespace.get("secret", "api")
    assert "Nothing to remove" in namespace.torchcrate("undeploy", "--name", "tiny").stdout
    eventually(lambda: not namespace.pods("tiny"))


def test_another_owners_object_is_not_taken_over(namespace, tiny):
    namespace.kubectl("create", "service", "clusterip", "tiny", "--tcp=5432")
    before = specs(namespace)
    assert "did not make service/tiny" in namespace.torchcrate("deploy", "--image", tiny, status=2).stderr
    assert specs(namespace) == before


def test_a_missing_namespace_is_found_before_the_build(namespace, registry):
    settings = [*images.TINY, "--registry", registry, "--namespace", f"{namespace.name}-missing"]
    assert "create namespace" in namespace.torchcrate("deploy", *settings, status=2).stderr
    assert list(namespace.folder.iterdir()) == []


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["--token-secret", "absent"], 'secret "absent" not found'),
        (["--runtime-class", "absent", "--rollout-deadline", "3"], 'RuntimeClass "absent" not found'),
        (["--node-selector", "pool=absent", "--rollout-deadline", "3"], "no node accepts the pod"),
        (["--cpu", "10m", "--rollout-deadline", "3"], "no new pod turned ready for 3 s"),
    ],
)
def test_a_failed_first_rollout_says_why_and_leaves_nothing(namespace, tiny, settings, cause):
    failed = namespace.torchcrate("deploy", "--image", tiny, *settings, status=1)
    assert cause in failed.stderr
    assert "no previous version" in failed.stderr
    assert namespace.objects() == []


def test_a_missing_image_can_be_left_to_look_at(namespace, tiny):
    missing = f"{tiny.partition('@')[0]}@sha256:{'0' * 64}"
    failed = namespace.torchcrate("deploy", *images.TINY, "--image", missing, "--no-rollback", status=1)
    assert "the registry does not have the image" in failed.stderr
    assert namespace.objects() == MADE


def test_a_private_registry_refuses_the_pull_until_there_is_a_secret(throwaway, namespace, tiny, tmp_path):
    with docker_registry(tmp_path / "private", password=True) as private:
        login, image = f"{USER}:{PASSWORD}", f"{private.host}/tiny@{tiny.partition('@')[2]}"
        plain = ["--src-tls-verify=false", "--dest-tls-verify=false", "--preserve-digests", "--quiet"]
        images.skopeo("copy", *plain, "--dest-creds", login, f"docker://{tiny}", f"docker://{image}")
        settings = [*images.TINY, "--image", image]
        failed = namespace.torchcrate("deploy", *settings, status=1)
        assert "the registry refused the pull" in failed.stderr
        assert "PULL_SECRET" in failed.stderr

        auths = json.dumps({"auths": {private.host: {"auth": base64.b64encode(login.encode()).decode()}}})
        kind = "--type=kubernetes.io/dockerconfigjson"
        namespace.kubectl(
            "create", "secret", "generic", "login", kind, f"--from-literal=.dockerconfigjson={auths}"
        )
        namespace.torchcrate("deploy", *settings, "--pull-secret", "login")


def test_a_role_limited_to_the_namespace_is_enough(throwaway, namespace, tiny, tmp_path):
    namespace.kubectl("create", "serviceaccount", "ci")
    resources = "--resource=deployments.apps,services,pods"
    namespace.kubectl("create", "role", "ci", "--verb=get,list,create,patch,update,delete", resources)
    namespace.kubectl("create", "rolebinding", "ci", "--role=ci", f"--serviceaccount={namespace.name}:ci")
    config = json.loads(namespace.kubectl("config", "view", "--flatten", "--output=json"))
    config["users"][0]["user"] = {"token": namespace.kubectl("create", "token", "ci").strip()}
    config["contexts"][0]["context"]["namespace"] = namespace.name
    (file := tmp_path / "kubeconfig").write_text(json.dumps(config | {"current-context": namespace.context}))

    torchcrate("deploy", "--image", tiny, cwd=tmp_path, env={"KUBECONFIG": file})
    assert namespace.objects() == MADE
    torchcrate("undeploy", "--image", tiny, cwd=tmp_path, env={"KUBECONFIG": file})
    assert namespace.objects() == []
