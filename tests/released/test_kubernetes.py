"""Object names and selectors. A changed name orphans what runs, and a Deployment's selector cannot change."""

import io
import json
import os
import tarfile

import docker
import pytest
import yaml

from tests.released.support import STORED, as_released, assert_holds, invoke, recorded, shape

LABELS = json.loads((STORED / "labels.json").read_bytes())
NAMES = [
    *(
        "pets",
        "Pets",
        "pets-2",
        "pets_2",
        "pets.v2",
        "PETS_V2",
        "2pets",
        "42",
        "pets-",
        "my pets",
        "chât",
        "猫",
    ),
    *("vit_b_16", "vit-b-16", "kubernetes", "model", "yes", "1e3", "a--b"),
    *("a" * length for length in (40, 53, 54, 63, 64, 65, 200)),
    "a" * 43 + "-" + "b" * 20,
]
MODELS = [
    *("resnet50", "vit_b_16", "mobilenet_v3_small", "fasterrcnn_mobilenet_v3_large_320_fpn"),
    *("timm:resnet18.a1_in1k", "models.py:classification", "models.py:build_model", "pets.nets:Finder"),
]
EVERYTHING = [
    *("--namespace=vision", "--replicas=2", "--max-replicas=4", "--disruption-budget", "--prometheus"),
    *("--cpu=2", "--max-surge=25%", "--rollout-deadline=20m", "--node-selector=pool=gpu"),
    *("--runtime-class=nvidia", "--pull-secret=login", "--token-secret=tokens"),
]


def test_the_names_that_undeploy_looks_for(empty_cluster, users_files):
    words = [*(f"--name={name}" for name in NAMES), *(f"--model={model}" for model in MODELS)]
    found = {word: json.loads(invoke("undeploy", word, "--json").stdout)["name"] for word in words}
    as_released("object-names", found)


@pytest.fixture(scope="module")
def images():
    """Empty images that carry the labels of two which the release built."""
    api = docker.from_env().api
    tarfile.open(fileobj=(empty := io.BytesIO()), mode="w").close()
    made = {}
    for device, labels in LABELS.items():
        changes = [f"LABEL {name}={json.dumps(value)}" for name, value in labels.items()]
        name = f"released-{device}-{os.getpid()}"
        api.import_image_from_data(empty.getvalue(), name, "old", changes)
        made[device] = f"{name}:old"
    yield made
    for image in made.values():
        api.remove_image(image)


def by_kind(image, *words):
    """The objects, with named lists as mappings so that they may grow, and without what is left free."""

    def frozen(value):
        if isinstance(value, dict):
            free = ("memory", "torchcrate.dev/revision", "serving.kserve.io/deploymentMode")
            return {key: None if key in free else frozen(item) for key, item in value.items()}
        if isinstance(value, list):
            keys = [isinstance(item, dict) and (item.get("name") or item.get("key")) for item in value]
            return dict(zip(keys, map(frozen, value), strict=True)) if all(keys) else list(map(frozen, value))
        return "IMAGE" if value == image else value

    objects = yaml.safe_load_all(invoke("manifests", "--image", image, *words).stdout)
    return {item["kind"]: frozen(item) for item in objects}


def without_timing(value):
    """How long a probe or a shutdown waits is no interface."""
    if not isinstance(value, dict):
        return value
    free = ("periodSeconds", "timeoutSeconds", "failureThreshold", "terminationGracePeriodSeconds", "preStop")
    return {key: without_timing(item) for key, item in value.items() if key not in free}


def assert_selectors(objects, name):
    labels = {"app.kubernetes.io/name": name, "app.kubernetes.io/managed-by": "torchcrate"}
    for item in objects.values():
        assert_holds(item["metadata"], {"name": name, "labels": labels})
    assert objects["Deployment"]["spec"]["selector"] == {"matchLabels": labels}
    assert objects["Service"]["spec"]["selector"] == labels
    assert objects["PodDisruptionBudget"]["spec"]["selector"] == {"matchLabels": labels}
    assert objects["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]["name"] == name


@pytest.mark.engine
def test_manifests_from_an_old_images_labels(images):
    found = {
        "gpu": by_kind(images["gpu"]),
        "cpu": by_kind(images["cpu"]),
        "everything": by_kind(images["gpu"], *EVERYTHING),
        "kserve": by_kind(images["gpu"], "--kserve"),
    }
    as_released("manifests", without_timing(found))
    assert_selectors(found["everything"], "resnet50")
    told = json.loads(invoke("manifests", "--image", images["gpu"], "--json").stdout)
    as_released("manifests-json", shape(told | {"manifests": []}))


@pytest.mark.engine
@pytest.mark.slow
def test_names_and_selectors_in_manifests(images):
    names = recorded("object-names")
    for word in (f"--name={name}" for name in NAMES):
        assert_selectors(by_kind(images["cpu"], word, *EVERYTHING), names[word])


@pytest.mark.engine
@pytest.mark.parametrize("device", LABELS)
def test_inspect_reads_an_old_images_labels(images, device):
    told = json.loads(invoke("inspect", images[device], "--json").stdout)
    assert told["labels"] == LABELS[device]
    model = json.loads(LABELS[device]["dev.torchcrate.model"])
    assert_holds(told["model"], model)
    as_released(
        f"inspect-{device}", told | dict.fromkeys(["image", "id", "size", "platform", "labels", "model"])
    )
    assert model["weights"]["sha256"][:12] in invoke("inspect", images[device]).stdout
