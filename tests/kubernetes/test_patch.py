"""KUBE_PATCH through the real Kustomize in kubectl, with no cluster."""

import kubernetes_validate
import pytest
import yaml

from tests.kubernetes.workloads import AMBIGUOUS, EVERY_OPTION, workload
from tests.support import REPOSITORY
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.kubernetes import additions, manifests
from torchcrate.builder.kubernetes.names import REVISION_LABEL, labels
from torchcrate.builder.kubernetes.pod import pod_of
from torchcrate.builder.kubernetes.yaml_text import to_yaml

EXAMPLES = sorted((REPOSITORY / "examples/patches").glob("*.yaml"))
DEPLOYMENT = "apiVersion: apps/v1\nkind: Deployment\nmetadata: {name: resnet50}\n"
needs_kubectl = pytest.mark.slow


def in_pod(spec):
    return f"{DEPLOYMENT}spec: {{template: {{spec: {{{spec}}}}}}}\n"


def operation(text, kind="Deployment"):
    return f"target: {{kind: {kind}}}\npatch: [{{{text}}}]\n"


@pytest.fixture
def patched(tmp_path):
    def render(text, **settings):
        (file := tmp_path / "patch.yaml").write_text(text)
        return manifests.objects(workload(kube_patch=file, **settings))

    return render


@needs_kubectl
def test_the_examples_fit_the_objects_that_they_stand_beside():
    # A name that YAML would read as a truth value.
    made = manifests.objects(workload(name="on", namespace="vision", kube_patch=",".join(map(str, EXAMPLES))))
    made = {item["kind"]: item for item in yaml.safe_load_all(to_yaml(made))}
    assert list(made) == ["Deployment", "Service", "Ingress", "ServiceAccount", "ServiceMonitor"]
    for kind, item in made.items():
        assert (item["metadata"]["namespace"], item["metadata"]["labels"]) == ("vision", labels("on"))
        if kind != "ServiceMonitor":
            kubernetes_validate.validate(item, "1.34", strict=True)

    pod, service = made["Deployment"]["spec"]["template"], made["Service"]
    assert pod["spec"]["serviceAccountName"] == made["ServiceAccount"]["metadata"]["name"] == "on"
    [rule] = pod["spec"]["affinity"]["podAntiAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"]
    assert (
        rule["podAffinityTerm"]["labelSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    )
    port = service["spec"]["ports"][0]["name"]
    backend = made["Ingress"]["spec"]["rules"][0]["http"]["paths"][0]["backend"]
    assert backend == {"service": {"name": service["metadata"]["name"], "port": {"name": port}}}
    monitor = made["ServiceMonitor"]["spec"]
    assert monitor["selector"]["matchLabels"] == service["metadata"]["labels"]
    assert monitor["endpoints"][0]["port"] == port
    assert additions.recorded([service]) == {
        "ingress.networking.k8s.io/on",
        "serviceaccount/on",
        "servicemonitor.monitoring.coreos.com/on",
    }


@needs_kubectl
@pytest.mark.parametrize("kserve", [False, True])
def test_what_is_not_patched_stays_as_it_was(patched, kserve):
    words = [
        *AMBIGUOUS,
        "=",
        "<<",
        "1:30",
        "~",
        "a: b # c",
        " two\nlines ",
        "猫😀",
        "$(HOME)",
        "1e+06",
        "1_0.5",
    ]
    settings = EVERY_OPTION | {
        "kserve": kserve,
        "server_env": {f"V{n}": word for n, word in enumerate(words)},
    }
    expected = manifests.objects(workload(**settings))
    expected[-1]["spec"]["maxUnavailable"] = 2
    change = operation("op: replace, path: /spec/maxUnavailable, value: 2", "PodDisruptionBudget")
    assert patched(change, **settings) == expected


@needs_kubectl
def test_a_patched_pod_keeps_the_server_first_and_is_a_new_revision(patched):
    secret = "{name: TORCHCRATE_TOKEN, valueFrom: {secretKeyRef: {name: a, key: b}}}"
    day = "{name: C, value: 2026-01-02}"
    server = f"{{name: server, env: [{secret}, {{name: A, value: 'on'}}, {{name: B, value: '1e3'}}, {day}]}}"
    text = in_pod(f"containers: [{{name: proxy, image: proxy}}, {server}]")
    pod = pod_of(patched(text, server_env="A=word")[0])
    plain = pod_of(manifests.objects(workload(server_env="A=word"))[0])
    assert [container["name"] for container in pod["spec"]["containers"]] == ["server", "proxy"]
    values = {variable["name"]: variable.get("value") for variable in pod["spec"]["containers"][0]["env"]}
    assert {"A": "on", "B": "1e3", "C": "2026-01-02", "TORCHCRATE_DEVICE": "gpu"}.items() <= values.items()
    assert pod["metadata"]["labels"][REVISION_LABEL] != plain["metadata"]["labels"][REVISION_LABEL]


@needs_kubectl
def test_new_data_in_a_config_map_that_the_pod_reads_is_a_new_revision(patched):
    def revision(**values):
        text = in_pod("containers: [{name: server, envFrom: [{configMapRef: {name: read}}]}]")
        for name, value in values.items():
            text += f"---\napiVersion: v1\nkind: ConfigMap\nmetadata:\n name: {name}\ndata:\n A: {value}\n"
        return pod_of(patched(text)[0])["metadata"]["labels"][REVISION_LABEL]

    assert revision(read="a") == revision(read="a", dashboard="b") != revision(read="b")


@needs_kubectl
def test_a_number_that_replaces_a_percentage_stays_a_number(patched):
    made = patched(f"{DEPLOYMENT}spec: {{strategy: {{rollingUpdate: {{maxSurge: 2}}}}}}", max_surge="25%")
    assert made[0]["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == 2


@needs_kubectl
def test_an_inference_services_container_takes_a_json_patch(patched):
    change = operation(
        "op: add, path: /spec/predictor/containers/0/workingDir, value: /tmp", "InferenceService"
    )
    pod = pod_of(patched(change, kserve=True)[0])
    plain = pod_of(manifests.objects(workload(kserve=True))[0])
    assert pod["spec"]["containers"] == [plain["spec"]["containers"][0] | {"workingDir": "/tmp"}]
    assert pod["metadata"]["labels"] != plain["metadata"]["labels"]

    merge = "apiVersion: serving.kserve.io/v1beta1\nkind: InferenceService\nmetadata: {name: resnet50}\n"
    with pytest.raises(InputError, match="a list is replaced"):
        patched(merge + "spec: {predictor: {containers: [{name: kserve-container, tty: true}]}}", kserve=True)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (DEPLOYMENT.replace("resnet50", "other"), "line 1 of .* matches nothing"),
        (
            f"{DEPLOYMENT}---\n{DEPLOYMENT.replace('Deployment', 'Deploymnet')}",
            "line 5 of .* matches nothing",
        ),
        (DEPLOYMENT.replace("Deployment", "StatefulSet"), "matches nothing"),
        (DEPLOYMENT.replace("apps/v1", "extensions/v1beta1"), "matches nothing"),
        ("{apiVersion: v1, kind: service, metadata: {name: resnet50}}", "matches nothing"),
        (operation("op: remove, path: /spec", "HorizontalPodAutoscaler"), "matches nothing"),
        (operation("op: remove, path: /spec", "Deployment, labelSelector: a=b"), "target that is not"),
        (DEPLOYMENT.replace("}", ", namespace: other}"), "NAMESPACE is not set"),
        ("{apiVersion: v1, kind: Secret, metadata: {name: a}}", "would add a Secret"),
        ("{apiVersion: kustomize.config.k8s.io/v1alpha1, kind: Component, metadata: {name: a}}", "neither"),
        ("- {op: remove, path: /spec}", "neither"),
        ("# nothing\n---\n", "has no patch"),
        ("a: [", "not valid YAML"),
        ("&a [*a]", "contains itself"),
    ],
)
def test_what_matches_nothing_or_is_no_patch_is_refused(patched, text, problem):
    with pytest.raises(InputError, match=problem):
        patched(text)


@needs_kubectl
@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (in_pod("containers: [{name: resnet50, tty: true}]"), "the pod has no container resnet50"),
        (operation("op: replace, path: /spec/absent/field, value: 1"), "Kustomize cannot apply"),
        (in_pod("containers: [{name: server, image: other}]"), "its image"),
        (in_pod("containers: [{name: server, env: [{name: TORCHCRATE_PORT, value: '1'}]}]"), "SERVER_ENV"),
        (f"{DEPLOYMENT}$patch: delete", "removes or renames deployment.apps/resnet50"),
        (operation("op: remove, path: /spec/template/metadata/labels"), "changes the labels"),
        (operation("op: remove, path: /spec/template"), "without a part"),
    ],
)
def test_a_patch_that_misses_or_breaks_the_pod_is_refused(patched, text, problem):
    with pytest.raises(InputError, match=problem):
        patched(text)


def test_a_missing_kubectl_has_a_remedy(patched, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(StepError, match="kubectl, which is not on PATH"):
        patched(DEPLOYMENT)
