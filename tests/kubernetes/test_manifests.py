import logging
import re
from dataclasses import replace
from types import SimpleNamespace

import kubernetes_validate
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.kubernetes.workloads import (
    AMBIGUOUS,
    EVERY_OPTION,
    IMAGE,
    container,
    mebibytes,
    pod,
    rendered,
    text,
    workload,
)
from tests.support import REPOSITORY
from torchcrate.builder.errors import InputError
from torchcrate.builder.kubernetes.names import REVISION_LABEL, object_name
from torchcrate.builder.kubernetes.workload import warn_of_surprises
from torchcrate.builder.kubernetes.yaml_text import to_yaml
from torchcrate.builder.sources.from_torchvision import zoo
from torchcrate.serving.server.metrics import Metrics


@pytest.mark.parametrize(
    ("version", "settings"), [("1.30", EVERY_OPTION), ("1.37", {}), ("1.34", {"gpus": 0})]
)
def test_objects_fit_kubernetes_schemas(version, settings):
    for item in rendered(**settings).values():
        assert kubernetes_validate.validate(item, version, strict=True) == version


def test_the_schemas_catch_a_misspelt_field():
    deployment = rendered()["Deployment"]
    deployment["spec"]["template"]["spec"]["containers"][0]["lifeCycle"] = {}
    with pytest.raises(kubernetes_validate.ValidationError, match="lifeCycle"):
        kubernetes_validate.validate(deployment, "1.34", strict=True)


def test_a_gpu_image_gets_a_gpu_and_needs_no_spare_one():
    made = rendered()
    assert list(made) == ["Deployment", "Service"]
    assert made["Deployment"]["spec"]["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    assert "namespace" not in made["Deployment"]["metadata"]
    assert container()["image"] == str(IMAGE)
    assert container()["resources"]["limits"]["nvidia.com/gpu"] == 1
    assert pod()["tolerations"] == [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]


@pytest.mark.parametrize("settings", [{"gpus": 0}, {"facts": {"device": "cpu"}}])
def test_without_gpus_the_old_pod_stays_until_the_new_one_is_ready(settings):
    assert "nvidia.com/gpu" not in text(**settings)
    assert {"name": "TORCHCRATE_DEVICE", "value": "cpu"} in container(**settings)["env"]
    strategy = rendered(**settings)["Deployment"]["spec"]["strategy"]
    assert strategy["rollingUpdate"] == {"maxSurge": 1, "maxUnavailable": 0}


def test_a_cpu_image_gets_no_gpu():
    with pytest.raises(InputError, match="GPUS=1"):
        workload({"device": "cpu"}, gpus=1)


def test_the_pod_is_locked_down_and_probed():
    spec, server = pod(), container()
    assert spec["enableServiceLinks"] is spec["automountServiceAccountToken"] is False
    assert server["securityContext"]["readOnlyRootFilesystem"] is True
    assert 0 < server["lifecycle"]["preStop"]["sleep"]["seconds"] < spec["terminationGracePeriodSeconds"]
    paths = [server[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "readiness", "liveness")]
    assert paths == ["/health/ready", "/health/ready", "/health/live"]


def test_every_option_has_its_effect():
    made, spec = rendered(**EVERY_OPTION), pod(**EVERY_OPTION)
    deployment, autoscaler = made["Deployment"]["spec"], made["HorizontalPodAutoscaler"]["spec"]
    assert {item["metadata"]["namespace"] for item in made.values()} == {"vision"}
    assert "replicas" not in deployment
    assert (autoscaler["minReplicas"], autoscaler["maxReplicas"]) == (2, 5)
    assert deployment["strategy"]["rollingUpdate"] == {"maxSurge": "25%", "maxUnavailable": 0}
    assert deployment["progressDeadlineSeconds"] == 1200
    assert deployment["template"]["metadata"]["annotations"]["prometheus.io/scrape"] == "true"
    assert made["PodDisruptionBudget"]["spec"]["selector"] == deployment["selector"]
    assert spec["nodeSelector"] == {"nvidia.com/gpu.product": "NVIDIA-L4", "spot": "true"}
    assert (spec["runtimeClassName"], spec["imagePullSecrets"]) == ("nvidia", [{"name": "login"}])
    token = {"name": "TORCHCRATE_TOKEN", "valueFrom": {"secretKeyRef": {"name": "tokens", "key": "vision"}}}
    assert token in spec["containers"][0]["env"]
    assert spec["containers"][0]["resources"]["requests"] == {"cpu": "1.5", "memory": "6Gi"}


@pytest.mark.parametrize("resource", ["nvidia.com/mig-1g.10gb", "nvidia.com/gpu.shared"])
def test_a_part_of_a_gpu_is_asked_for_by_its_name(resource):
    limits = container(gpu_resource=resource)["resources"]["limits"]
    assert limits.keys() == {"cpu", "memory", resource} and limits[resource] == 1
    assert [each["key"] for each in pod(gpu_resource=resource)["tolerations"]] == ["nvidia.com/gpu", resource]


def test_the_autoscaler_follows_a_metric_that_the_server_has_and_the_documented_rule_serves():
    autoscaler = rendered(max_replicas=4, autoscale_queue=8)["HorizontalPodAutoscaler"]
    kubernetes_validate.validate(autoscaler, "1.30", strict=True)
    [metric] = autoscaler["spec"]["metrics"]
    assert metric["pods"]["target"] == {"type": "AverageValue", "averageValue": "8"}
    name = metric["pods"]["metric"]["name"]
    assert Metrics(SimpleNamespace()).registry.get_sample_value(name) == 0
    assert f"seriesQuery: '{name}{{" in (REPOSITORY / "docs/kubernetes.md").read_text()

    both = rendered(max_replicas=4, autoscale_queue=8, autoscale_cpu=80)["HorizontalPodAutoscaler"]
    assert [metric["type"] for metric in both["spec"]["metrics"]] == ["Pods", "Resource"]


def test_kserve_gets_the_same_pod():
    made = rendered(kserve=True, **EVERY_OPTION)
    assert list(made) == ["InferenceService", "PodDisruptionBudget"]
    predictor = made["InferenceService"]["spec"]["predictor"]
    assert (predictor["minReplicas"], predictor["maxReplicas"], predictor["scaleMetric"]) == (2, 5, "cpu")
    expected = pod(**EVERY_OPTION)
    expected["containers"][0]["name"] = "kserve-container"
    expected["containers"][0]["env"].append({"name": "PROTOCOL", "value": "v2"})
    served_name = {"name": "TORCHCRATE_SERVED_NAME", "value": made["InferenceService"]["metadata"]["name"]}
    expected["containers"][0]["env"].append(served_name)
    assert {key: predictor[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("larger", "by"),
    [({"file_size": 2_500_000_000}, 2 * 2300), ({"batch_size": 64}, 2000), ({"task": "detection"}, 512)],
)
def test_memory_follows_the_model(larger, by):
    usual, more = (container(gpus=0, facts=facts)["resources"] for facts in ({}, larger))
    assert mebibytes(more["requests"]["memory"]) > mebibytes(usual["requests"]["memory"]) + by
    assert mebibytes(more["limits"]["memory"]) > mebibytes(more["requests"]["memory"])


def test_only_a_change_to_the_pod_restarts_it():
    def revision(**settings):
        return rendered(**settings)["Deployment"]["spec"]["template"]["metadata"]["labels"][REVISION_LABEL]

    assert revision() == revision(replicas=3, rollout_deadline=5, max_surge=2, disruption_budget=True)
    assert revision() != revision(image=replace(IMAGE, digest="sha256:" + "0" * 64))


def test_the_order_of_node_labels_does_not_change_the_bytes():
    assert text(node_selector="a=1,b=2") == text(node_selector={"b": "2", "a": "1"})


@pytest.mark.parametrize("word", AMBIGUOUS)
def test_text_that_looks_like_a_value_is_quoted(word):
    assert f'key: "{word}"\n' in text(node_selector={"key": word})


@given(st.text())
def test_any_text_survives_the_yaml(word):
    assert yaml.safe_load(to_yaml([{word: word}])) == {word: word}


def assert_valid_and_distinct(model_names):
    names = {object_name(name) for name in model_names}
    assert len(names) == len({name.lower() for name in model_names})
    for name in names:
        assert re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", name)
        assert len(f"{name}-predictor") <= 63


@given(st.lists(st.text() | st.text("aB1-_.", max_size=4), min_size=2, max_size=30))
def test_any_model_names_give_valid_and_distinct_object_names(model_names):
    assert_valid_and_distinct(model_names)


def test_near_names_stay_apart():
    spellings = [name.replace("_", separator) for name in zoo.MODELS for separator in "_-."]
    assert_valid_and_distinct([*spellings, "a" * 70 + "1", "a" * 70 + "2", "3d", "model-3d", "猫", "犬"])


def test_usual_names_stay_readable():
    assert [*map(object_name, ["resnet50", "vit_b_16", "Bird-Finder"])] == [
        "resnet50",
        "vit-b-16",
        "bird-finder",
    ]


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({}, "downtime"),
        ({"gpus": 0, "max_surge": "0%"}, "downtime"),
        ({"replicas": 2}, None),
        ({"max_surge": 1}, None),
        ({"gpus": 0}, None),
        ({"replicas": 2, "image": replace(IMAGE, tag="v1", digest=None)}, "no digest"),
        ({"replicas": 2, "gpus": 2}, "one GPU"),
        ({"replicas": 2, "prometheus": True, "token_secret": "a"}, "/metrics"),
        ({"gpus": 0, "disruption_budget": True}, "drain"),
        ({"gpus": 0, "gpu_resource": "nvidia.com/gpu.shared"}, "no effect"),
        ({"gpus": 0, "memory": "1Gi", "server_env": "TORCHCRATE_INSTANCES=4"}, "does not follow"),
        ({"gpus": 0, "max_replicas": 2, "autoscale_queue": 8}, "to scrape"),
    ],
)
def test_warnings(caplog, settings, warning):
    warn_of_surprises(workload(**settings))
    warnings = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    assert [warning in said for said in warnings] == ([True] if warning else [])
