"""ON_CLUSTER, and the look at the nodes' GPUs, on a real node with a small image."""

import json
import shutil
import signal
import subprocess

import pytest

import torchcrate as api
from tests.kubernetes import images
from tests.kubernetes.namespace import eventually
from tests.support import TORCHCRATE, torchcrate
from torchcrate.builder.image.engine.docker_api import connect
from torchcrate.builder.kubernetes import additions
from torchcrate.builder.kubernetes.kubectl import Cluster

pytestmark = pytest.mark.cluster

# The server's container cannot start without the patch's account and ConfigMap, and the sidecar never ends.
PATCH = """
apiVersion: apps/v1
kind: Deployment
metadata: {name: tiny}
spec:
  template:
    spec:
      serviceAccountName: tiny
      terminationGracePeriodSeconds: 1
      containers:
      - name: server
        envFrom: [{configMapRef: {name: tiny}}]
        lifecycle: null
      - name: sidecar
        image: %s
        command: [sleep, inf]
        securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
---
{apiVersion: v1, kind: ServiceAccount, metadata: {name: tiny}}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: tiny}, data: {TEAM: vision}}
"""


@pytest.fixture(scope="module")
def for_gpu(tiny, tmp_path_factory):
    return images.push_labelled_for_gpu(tiny, tmp_path_factory.mktemp("for-gpu"))


def checks(namespace):
    return namespace.get("jobs,pods,configmaps", "--selector=torchcrate.dev/check")["items"]


def tags(name):
    """Each tag's digest. Those of the attached documents are left out."""
    flag = images.tls_flag(name)
    listed = json.loads(images.skopeo("list-tags", flag, f"docker://{name}"))["Tags"]
    return {
        tag: images.skopeo("inspect", flag, "--format={{.Digest}}", f"docker://{name}:{tag}").decode().strip()
        for tag in listed
        if not tag.startswith("sha256-")
    }


def test_the_tag_moves_only_after_the_job_has_passed(namespace, registry, for_gpu):
    prefix = f"{registry}/{namespace.name}"
    name, flags = f"{prefix}/tiny", [images.tls_flag(registry, side) for side in ("src-", "dest-")]
    images.skopeo("copy", "--quiet", *flags, f"docker://{for_gpu}", f"docker://{name}:cluster-test")
    before = tags(name)
    settings = [*images.TINY, "--registry", prefix, "--on-cluster"]
    try:
        failed = namespace.torchcrate("push", *settings, "--memory", "24Mi", status=1)
        assert "ran out of memory (its limit is 24Mi)" in failed.stderr
        assert f"{name}:cluster-test was not moved" in failed.stderr
        assert (failed.stdout, tags(name), checks(namespace)) == ("", before, [])

        passed = namespace.torchcrate(
            "push", *settings, "--server-env", "TORCHCRATE_SPEED_UPS=warp", "--json"
        )
    finally:
        connect().client.images.remove(f"{name}:cluster-test", noprune=True)
    told = json.loads(passed.stdout)
    digest = told["reference"].partition("@")[2]
    assert digest != before["cluster-test"]
    assert tags(name) == dict.fromkeys(told["tags"], digest)
    assert checks(namespace) == []
    proof = told["on_cluster"]
    assert (proof["device"], proof["batch_sizes"], proof["namespace"]) == ("cpu", [1], namespace.name)
    assert "speed-up not offered here: warp" in passed.stderr
    [report] = namespace.folder.rglob("report.json")
    assert json.loads(report.read_text())["on_cluster"] == proof
    published = json.loads(torchcrate("inspect", told["reference"], "--remote", "--json").stdout)
    assert {"passed": True, "gpu_exercised": False}.items() <= published["verification"]["on_cluster"].items()
    assert namespace.name not in json.dumps(published["verification"])


@pytest.mark.skipif(not shutil.which("cosign"), reason="cosign is not installed")
def test_deploy_signs_and_neither_tags_nor_rolls_out_before_a_pass(namespace, registry, monkeypatch):
    monkeypatch.chdir(namespace.folder)
    monkeypatch.setenv("COSIGN_PASSWORD", "key password")
    subprocess.run(["cosign", "generate-key-pair"], check=True, capture_output=True)
    prefix = f"{registry}/{namespace.name}"
    name, flags = f"{prefix}/tiny", iter(images.TINY)
    settings = {flag[2:].replace("-", "_"): value for flag, value in zip(flags, flags, strict=True)}
    settings |= {"registry": prefix, "kube_context": namespace.context, "namespace": namespace.name}
    settings |= {"on_cluster": True, "cosign_key": "cosign.key"}
    try:
        with pytest.raises(api.StepError, match="ran out of memory"):
            api.deploy(**settings, memory="24Mi")
        assert (tags(name), namespace.objects(), checks(namespace)) == ({}, [], [])
        deployed = api.deploy(**settings)
    finally:
        connect().client.images.remove(f"{name}:cluster-test", noprune=True)
    [pod] = namespace.pods("tiny")
    assert pod["spec"]["containers"][0]["image"] == f"{name}@{tags(name)['cluster-test']}"
    # The report of the check is attached after the signature, and must not displace it.
    verify = ["cosign", "verify", "--key=cosign.pub", "--insecure-ignore-tlog", f"{name}:cluster-test"]
    assert len(json.loads(subprocess.run(verify, check=True, stdout=subprocess.PIPE).stdout)) == 1
    published = json.loads(torchcrate("inspect", deployed["reference"], "--remote", "--json").stdout)
    assert published["verification"]["on_cluster"]["passed"]


def test_a_patched_pod_is_checked_and_the_check_leaves_the_running_one_alone(namespace, tiny):
    where = {"kube_context": namespace.context, "namespace": namespace.name}
    (patch := namespace.folder / "patch.yaml").write_text(PATCH % tiny)
    deployed = api.deploy(image=tiny, on_cluster=True, kube_patch=patch, disruption_budget=True, **where)
    assert (deployed["on_cluster"]["passed"], deployed["ready"], checks(namespace)) == (True, 1, [])
    [serving] = namespace.pods("tiny")

    # With so little CPU, the check is still running when the signal comes.
    patch.write_text(patch.read_text().replace("TEAM: vision", "TEAM: next"))
    settings = ["--image", tiny, "--on-cluster", "--kube-patch", patch, "--cpu", "100m"]
    flags = ["--kube-context", namespace.context, "--namespace", namespace.name]
    command = [*TORCHCRATE, "deploy", *flags, *settings]
    with subprocess.Popen(command, cwd=namespace.folder, stderr=subprocess.PIPE, text=True) as process:
        try:
            eventually(lambda: process.poll() or "podIP" in json.dumps(checks(namespace)))
            [copy] = (item for item in checks(namespace) if item["kind"] == "ConfigMap")
            [endpoints] = namespace.get("endpointslices")["items"]
            budget = namespace.get("pdb", "tiny")["status"]
        finally:
            process.send_signal(signal.SIGTERM)
        said = process.stderr.read()
    assert process.returncode == 130, said
    assert [item["targetRef"]["name"] for item in endpoints["endpoints"]] == [serving["metadata"]["name"]]
    assert (budget["expectedPods"], budget["currentHealthy"]) == (1, 1)
    assert checks(namespace) == []
    assert namespace.get("deployment", "tiny")["metadata"]["generation"] == 1
    assert namespace.get("serviceaccount", "tiny")
    assert (copy["data"], namespace.get("configmap", "tiny")["data"]) == (
        {"TEAM": "next"},
        {"TEAM": "vision"},
    )


def test_only_what_was_lent_and_is_still_unused_is_taken_back(namespace):
    theirs, unused, deployed = objects = [
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}}
        for name in ("theirs", "unused", "deployed")
    ]
    namespace.kubectl("create", "--filename=-", stdin=json.dumps(theirs))
    with (
        pytest.raises(KeyboardInterrupt),
        additions.created_temporarily(Cluster(namespace.context, namespace.name), objects),
    ):
        assert namespace.get("serviceaccount", unused["metadata"]["name"])
        namespace.kubectl("apply", "--filename=-", stdin=json.dumps(deployed))
        raise KeyboardInterrupt
    left = [item["metadata"]["name"] for item in namespace.get("serviceaccounts")["items"]]
    assert left == ["default", "deployed", "theirs"]


def test_a_gpu_image_passes_with_no_gpus_and_says_that_none_was_exercised(namespace, for_gpu):
    passed = namespace.torchcrate("smoke", for_gpu, "--on-cluster", "--gpus", "0", "--json")
    assert json.loads(passed.stdout)["on_cluster"]["gpu_exercised"] is False
    assert "With GPUS=0 no GPU was exercised" in passed.stderr


def test_smoke_says_when_no_gpu_is_free(namespace, for_gpu):
    settings = [for_gpu, "--on-cluster", "--gpus", "64", "--rollout-deadline", "2"]
    failed = namespace.torchcrate("smoke", *settings, status=1)
    assert "The check on the cluster failed: no node has a free GPU" in failed.stderr
    assert checks(namespace) == []


def test_a_gpu_that_cannot_run_the_image_stops_the_rollout_before_it_begins(
    namespace, for_gpu, gpu_without_a_device
):
    failed = namespace.torchcrate("deploy", "--image", for_gpu, "--on-cluster", status=1)
    assert "The check on the cluster failed: the pod got no usable GPU" in failed.stderr
    assert "Node: throwaway" in failed.stderr

    driver = "nvidia.com/cuda.driver-version.major"
    namespace.kubectl("label", "node", "throwaway", f"{driver}=550")
    try:
        refused = namespace.torchcrate("deploy", "--image", for_gpu, status=2)
    finally:
        namespace.kubectl("label", "node", "throwaway", f"{driver}-")
    assert "throwaway (driver 550): its driver is older than 580" in refused.stderr
    assert "CUDA=12." in refused.stderr
    assert (namespace.objects(), checks(namespace)) == ([], [])


def test_smoke_checks_this_machines_image_and_not_the_registrys_of_that_name(namespace, tiny, for_gpu):
    name = for_gpu.partition("@")[0]
    before, engine = tags(name), connect()
    engine.client.images.get(f"{name}:cluster-test").tag(name, "labelled-for-gpu")
    where = {"kube_context": namespace.context, "namespace": namespace.name}
    try:
        proof = api.smoke(f"{name}:labelled-for-gpu", on_cluster=True, **where)
    finally:
        engine.client.images.remove(f"{name}:labelled-for-gpu", noprune=True)
    assert (proof["passed"], proof["device"]) == (True, "cpu")
    assert (tags(name), checks(namespace)) == (before, [])


def test_a_role_without_jobs_is_found_before_the_build_and_needs_no_nodes(
    throwaway, namespace, registry, for_gpu, tmp_path
):
    namespace.kubectl("create", "serviceaccount", "ci")
    verbs = "--verb=get,list,create,patch,update,delete"
    namespace.kubectl("create", "role", "ci", verbs, "--resource=deployments.apps,services,pods")
    namespace.kubectl("create", "rolebinding", "ci", "--role=ci", f"--serviceaccount={namespace.name}:ci")
    config = json.loads(namespace.kubectl("config", "view", "--flatten", "--output=json"))
    config["users"][0]["user"] = {"token": namespace.kubectl("create", "token", "ci").strip()}
    (file := tmp_path / "kubeconfig").write_text(json.dumps(config))
    limited = {"env": {"KUBECONFIG": file}}

    settings = [*images.TINY, "--registry", registry, "--on-cluster"]
    refused = namespace.torchcrate("push", *settings, status=2, **limited)
    assert "you may not create jobs.batch, get jobs.batch, delete jobs.batch." in refused.stderr
    assert list(tmp_path.iterdir()) == [file]
    settings = ["--image", for_gpu, "--gpus", "64", "--rollout-deadline", "1"]
    assert "The rollout failed" in namespace.torchcrate("deploy", *settings, status=1, **limited).stderr
