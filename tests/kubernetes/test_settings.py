import pytest

from tests.kubernetes.workloads import read
from torchcrate.builder.errors import InputError


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("image", "Team/Model Name"),
        ("namespace", "Vision"),
        ("namespace", "a\nkind: Secret"),
        ("namespace", "n" * 64),
        ("replicas", "0"),
        ("replicas", "two"),
        ("gpus", "-1"),
        ("gpus", "0.5"),
        ("gpu_resource", "mig-1g.10gb"),
        ("gpu_resource", "memory"),
        ("gpu_resource", "kubernetes.io/gpu"),
        ("autoscale_queue", "0"),
        ("kube_patch", "absent.yaml"),
        ("kube_patch", ","),
        ("cpu", "0"),
        ("cpu", "2 cores"),
        ("memory", "512"),
        ("memory", "512m"),
        ("memory", "0Gi"),
        ("max_surge", "150%"),
        ("max_surge", "-1"),
        ("rollout_deadline", "0"),
        ("rollout_deadline", "soon"),
        ("node_selector", "gpu"),
        ("node_selector", "a=b c"),
        ("node_selector", "a=1,a=2"),
        ("node_selector", "a=" + "b" * 64),
        ("node_selector", "{a: b}"),
        ("runtime_class", "nvidia_runtime"),
        ("pull_secret", "--all"),
        ("pull_secret", "s" * 254),
        ("token_secret", "name:"),
        ("token_secret", "name:.."),
    ],
)
def test_what_kubernetes_would_refuse_is_refused_first(key, value):
    with pytest.raises(InputError, match=f"^{key.upper()}="):
        read({key: value})


def test_an_autoscaler_needs_room():
    with pytest.raises(InputError, match="MAX_REPLICAS=2 is below REPLICAS=3"):
        read({"replicas": "3", "max_replicas": "2"})


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({}, "without MAX_REPLICAS"),
        ({"max_replicas": 2, "kserve": True}, "KServe makes its own"),
        ({"max_replicas": 2, "server_env": "TORCHCRATE_MAX_QUEUE=32"}, "would never add a pod"),
    ],
)
def test_a_queue_target_that_could_not_scale_is_refused(settings, problem):
    with pytest.raises(InputError, match=problem):
        read({"autoscale_queue": 30, **settings})


@pytest.mark.parametrize("written", ["zone=a, spot=true", "[zone=a, spot=true]", "{zone: a, spot: true}"])
def test_node_labels_in_the_file(tmp_path, written):
    file = tmp_path / "torchcrate.yaml"
    file.write_text(f"node_selector: {written}\nimage: team/model:1.10\n")
    settings = read(file=file)
    assert (settings.node_selector, settings.image) == ((("spot", "true"), ("zone", "a")), "team/model:1.10")


def test_common_variables_count_only_as_make_arguments():
    exported = {
        "IMAGE": "ci:1",
        "CPU": "x86_64",
        "MEMORY": "lots",
        "TOKEN_SECRET": "abc",
        "PULL_SECRET": "{}",
        **dict.fromkeys(["SERVER_ENV", "GPU_RESOURCE", "AUTOSCALE_QUEUE", "KUBE_PATCH"], "production"),
    }
    assert read(environment=exported) == read()
    assert read(environment=exported | {"TORCHCRATE_MAKE_ARGUMENTS": "IMAGE"}).image == "ci:1"
