"""The parts of ON_CLUSTER that need no cluster, or that the test node cannot bring about."""

import json
import shutil
import subprocess
import sys

import pytest
from click.testing import CliRunner

from tests.kubernetes.workloads import EVERY_OPTION, workload
from tests.support import REPOSITORY
from torchcrate.builder.cli import cli, on_cluster
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.kubernetes import cluster_check, diagnosis, manifests
from torchcrate.builder.kubernetes.job import check_job, with_own_config_maps
from torchcrate.builder.kubernetes.kubectl import Cluster
from torchcrate.builder.kubernetes.pod import pod_of

FOLDER = REPOSITORY / "tests/released/0.1.0/folders/classification-onnx"
CLUSTER = Cluster("there", "vision")


def job_of(**settings):
    made = manifests.objects(workload(name="n" * 40, **settings))
    return made, check_job(pod_of(made[0]), "n" * 53, "0123abcd", 900)


@pytest.mark.parametrize("kserve", [False, True])
def test_the_job_has_the_pods_settings_and_nothing_selects_it(kserve):
    made, job = job_of(**EVERY_OPTION, kserve=kserve, server_env="TORCHCRATE_INSTANCES=2")
    served, checked = pod_of(made[0]), job["spec"]["template"]
    for key in ("nodeSelector", "runtimeClassName", "tolerations", "imagePullSecrets", "securityContext"):
        assert checked["spec"][key] == served["spec"][key]
    for key in ("image", "env", "resources", "startupProbe"):
        assert checked["spec"]["containers"][0][key] == served["spec"]["containers"][0][key]
    assert not checked["metadata"]["labels"].keys() & served["metadata"]["labels"].keys()
    assert len(job["metadata"]["name"]) <= 63
    # Kubernetes would take it for a variable.
    assert "$" not in checked["spec"]["containers"][0]["command"][2]


def test_the_job_reads_its_own_copy_of_a_config_map_that_the_patch_adds():
    pod = pod_of(manifests.objects(workload())[0])
    pod["spec"]["containers"][0]["envFrom"] = [
        {"configMapRef": {"name": name}} for name in ("ours", "theirs")
    ]
    pod["spec"]["volumes"] = [{"projected": {"sources": [{"configMap": {"name": "ours"}}]}}]
    added = [{"kind": "ConfigMap", "metadata": {"name": name}, "data": {name: "1"}} for name in ("a", "ours")]
    job = check_job(pod, "resnet50", "0123abcd", 900)
    [copy] = with_own_config_maps(job, added)
    name, spec = copy["metadata"]["name"], job["spec"]["template"]["spec"]
    assert name != "ours" and copy["data"] == {"ours": "1"}
    assert [item["configMapRef"]["name"] for item in spec["containers"][0]["envFrom"]] == [name, "theirs"]
    assert spec["volumes"][0]["projected"]["sources"] == [{"configMap": {"name": name}}]


def start_once(folder, report):
    """Run the Job's program on the real server, and give the pod as Kubernetes would show it."""
    program = job_of()[1]["spec"]["template"]["spec"]["containers"][0]["command"][2]
    serve = ["env", "TORCHCRATE_HOST=127.0.0.1", "TORCHCRATE_PORT=0", sys.executable, "-m"]
    done = subprocess.run([sys.executable, "-c", program, report, *serve, "torchcrate.serving.main", folder])
    return ended(report.read_text(), done.returncode)


def ended(message, status=0):
    state = {"terminated": {"exitCode": status, "message": message}}
    spec = {"nodeName": "gpu-1", "containers": [{"name": "injected-proxy"}, {"name": "server"}]}
    return {"spec": spec, "status": {"containerStatuses": [{"name": "server", "state": state}]}}


def test_a_pass_on_the_cpu_is_one_only_for_a_pod_without_a_gpu(tmp_path):
    pod = start_once(FOLDER, tmp_path / "report")
    passed = cluster_check.read_result(pod, CLUSTER, needs_gpu=False)
    assert (passed.device, passed.batch_sizes, passed.node) == ("cpu", (1, 2), "gpu-1")
    assert not passed.gpu_exercised and "no GPU was exercised" in on_cluster.describe_device(vars(passed))
    with pytest.raises(StepError, match="asked for a GPU, but the model ran on the CPU of the node gpu-1"):
        cluster_check.read_result(pod, CLUSTER, needs_gpu=True)

    on_gpu = {"device": "cuda", "device_name": "NVIDIA L4", "driver": "580.65.06"}
    pod = ended(json.dumps(json.loads((tmp_path / "report").read_text()) | on_gpu))
    described = on_cluster.describe_device(vars(cluster_check.read_result(pod, CLUSTER, needs_gpu=True)))
    assert described == "NVIDIA L4, NVIDIA driver 580.65.06"


def test_a_wrong_answer_is_explained_as_in_a_rollout(tmp_path):
    import numpy as np

    folder = shutil.copytree(FOLDER, tmp_path / "model")
    with np.load(folder / "expected.npz") as stored:
        changed = {name: value * 2 if value.dtype.kind == "f" else value for name, value in stored.items()}
    np.savez(folder / "expected.npz", **changed)
    assert diagnosis.of_pod(start_once(folder, tmp_path / "report")).cause == "the pod failed its self-check"


@pytest.mark.parametrize("message", ["", "[]", '{"device": "cuda"}'])
def test_status_0_without_a_verdict_is_no_pass(message):
    with pytest.raises(StepError, match="without a verdict"):
        cluster_check.read_result(ended(message), CLUSTER, needs_gpu=True)


def test_a_sidecar_that_is_stopped_after_the_server_is_not_blamed():
    pod, proxy = ended("The self-check failed.", 1), ended("", 137)["status"]["containerStatuses"][0]
    pod["status"]["initContainerStatuses"] = [proxy | {"name": "proxy"}]
    assert diagnosis.of_pod(pod).cause == "the pod failed its self-check"


@pytest.mark.parametrize(
    ("state", "passed", "cause"),
    [
        ({"running": {}}, True, None),
        ({"terminated": {"exitCode": 0, "finishedAt": "2026-01-01T00:00:01Z"}}, True, None),
        ({"terminated": {"exitCode": 1, "finishedAt": "2026-01-01T00:00:05Z"}}, True, None),
        (
            {"terminated": {"exitCode": 1, "finishedAt": "2026-01-01T00:00:04Z"}},
            False,
            "the pod's container proxy exited with status 1",
        ),
        ({"waiting": {"reason": "ContainerCreating"}}, False, None),
        ({"waiting": {"reason": "ImagePullBackOff"}}, False, "the node cannot pull the image"),
        (
            {"waiting": {"reason": "CreateContainerConfigError"}},
            False,
            "the pod's configuration is incomplete",
        ),
    ],
)
def test_a_server_that_passed_does_not_make_up_for_a_sidecar_that_is_down(state, passed, cause):
    pod = ended("{}")
    statuses = pod["status"]["containerStatuses"]
    statuses[0]["state"]["terminated"]["finishedAt"] = "2026-01-01T00:00:05Z"
    statuses.append({"name": "proxy", "state": state})
    done, trouble = cluster_check.judge(pod)
    assert (done, trouble and trouble.cause) == (passed, cause)


def test_a_failed_init_container_is_named():
    pod = ended("no route to the vault", 3)
    pod["status"] = {"initContainerStatuses": [pod["status"]["containerStatuses"][0] | {"name": "fetch"}]}
    assert diagnosis.of_pod(pod).cause == "the pod's container fetch exited with status 3"


@pytest.mark.parametrize(
    ("words", "variables", "said"),
    [
        ("push --model resnet50", {"NAMESPACE": "Not_Ours", "ON_CLUSTER": "1"}, "REGISTRY is not set"),
        ("push --model resnet50", {"NAMESPACE": "Not_Ours", "TORCHCRATE_ON_CLUSTER": "1"}, "Not_Ours"),
        ("smoke image --namespace vision", {}, "--namespace has no use here without --on-cluster"),
        ("smoke --on-cluster", {}, "Neither IMAGE nor MODEL"),
        ("smoke image --on-cluster --gpus 0 --require-gpu", {}, "the check gets no GPU"),
    ],
)
def test_settings_for_the_cluster_count_only_with_the_switch(words, variables, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failure = CliRunner().invoke(cli, words.split(), env=variables).exception
    assert isinstance(failure, InputError) and said in failure.problem


@pytest.mark.parametrize("make_arguments", ["", "ON_CLUSTER"])
def test_a_bare_variable_is_not_passed_over_in_silence(make_arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = {"ON_CLUSTER": "1", "TORCHCRATE_MAKE_ARGUMENTS": make_arguments}
    said = CliRunner().invoke(cli, ["push", "--model", "resnet50"], env=variables).stderr
    assert ("ON_CLUSTER is not read" in said) == (not make_arguments)
