"""`deploy` against a stand-in for KServe's webhook and controller, written from their source."""

import json
from subprocess import CompletedProcess

import pytest
import yaml

from tests.kubernetes.workloads import workload
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.kubernetes import manifests, release
from torchcrate.builder.kubernetes.kubectl import Cluster
from torchcrate.builder.kubernetes.names import INFERENCE_SERVICES, object_name
from torchcrate.builder.kubernetes.workload import warn_of_surprises
from torchcrate.builder.settings.resolve import from_keywords, resolve
from torchcrate.builder.workflows import deploy
from torchcrate.serving.server.config import Config

MODE = "serving.kserve.io/deploymentMode"
# GetDeploymentMode: the mode that each annotation gives. Any other gives the cluster's default, the first.
MODES = {
    "0.15": {"Serverless": "Serverless", "RawDeployment": "RawDeployment"},
    "0.16": {
        "Knative": "Knative",
        "Serverless": "Knative",
        "Standard": "Standard",
        "RawDeployment": "Standard",
    },
}
FIELDS = {"0.15": ["storageUri"], "0.16": ["storageUri", "storageUris"]}


def names_fit(name, namespace):
    """GetRawServiceLabel, and GenerateDomainName with the default template."""
    return len(f"isvc.{name}-predictor") <= 63 and len(f"{name}-predictor-{namespace}") <= 63


class KServe(Cluster):
    def __init__(self, version="0.16", namespace="vision"):
        super().__init__("test", namespace)
        self.version, self.service, self.has_route = version, None, False

    def get(self, *what):
        return [self.service] if what[0] == INFERENCE_SERVICES and self.service else []

    def get_if_allowed(self, *what):
        return None if what[0] == "namespaces" else self.get(*what)

    def run(self, *arguments, problem, stdin="", check=True):
        if arguments == ("get", "--raw=/openapi/v3/apis/serving.kserve.io/v1beta1"):
            schema = {"properties": {field: {} for field in FIELDS[self.version]}}
            return CompletedProcess(arguments, 0, json.dumps(schema))
        assert arguments[0] == "apply"
        service = yaml.safe_load(stdin)
        metadata, modes = service["metadata"], MODES[self.version]
        asked, recorded = metadata["annotations"][MODE], self.service and self.mode
        if recorded and asked != recorded:  # validateDeploymentMode
            raise StepError(f"deploymentMode cannot be changed from '{recorded}' to '{asked}'", "")
        if "--dry-run=server" not in arguments:
            assert names_fit(metadata["name"], self.namespace), "KServe would never start the pod"
            mode = recorded or modes.get(asked, next(iter(modes)))
            self.service = service | {"status": {"deploymentMode": mode}}
            # RawIngressReconciler, which deletes no Ingress.
            self.has_route |= metadata["labels"].get("networking.kserve.io/visibility") != "cluster-local"
        return CompletedProcess(arguments, 0, "")

    @property
    def mode(self):
        return self.service["status"]["deploymentMode"]

    def deploy(self, **settings):
        release.deploy(self, workload(kserve=True, **settings))


@pytest.fixture(autouse=True)
def no_pods(monkeypatch):
    monkeypatch.setattr(release.rollout, "wait", lambda *_: 1)


def test_it_stays_inside_the_cluster(caplog):
    cluster = KServe()
    cluster.deploy()
    cluster.deploy(replicas=2)
    assert not cluster.has_route and "public" not in caplog.text


def test_it_is_public_when_asked_and_warns_that_the_route_stays(caplog):
    cluster = KServe()
    cluster.deploy(kserve_public=True)
    cluster.deploy(kserve_public=True)
    assert cluster.has_route and "undeploy" not in caplog.text
    cluster.deploy()
    assert "undeploy and deploy again" in caplog.text


@pytest.mark.parametrize("secret", [None, "api"])
def test_a_public_model_with_no_token_gets_a_warning(caplog, secret):
    warn_of_surprises(workload(kserve=True, kserve_public=True, token_secret=secret))
    assert ("Set TOKEN_SECRET" in caplog.text) == (secret is None)


def test_only_the_prefixed_variable_makes_it_public():
    def read(**environment):
        return resolve(["deploy"], {}, environment, None)[0].deploy

    assert not read(KSERVE="1", KSERVE_PUBLIC="1").kserve_public
    assert read(KSERVE="1", TORCHCRATE_KSERVE_PUBLIC="1").kserve_public
    with pytest.raises(InputError, match="without KSERVE=1"):
        read(TORCHCRATE_KSERVE_PUBLIC="1")


@pytest.mark.parametrize(("version", "mode"), [("0.15", "RawDeployment"), ("0.16", "Standard")])
def test_each_version_deploys_without_knative_and_updates_even_after_an_upgrade(version, mode):
    cluster = KServe(version)
    cluster.deploy()
    assert cluster.mode == mode
    cluster.deploy(replicas=2)
    cluster.version = "0.16"
    cluster.deploy(replicas=3)
    assert cluster.service["spec"]["predictor"]["minReplicas"] == 3


@pytest.mark.parametrize("namespace_length", [1, 4, 5, 20, 51, 52, 63])
def test_a_name_is_kept_where_it_fits_and_refused_where_it_does_not(namespace_length):
    for length in range(1, 54):
        cluster, name = KServe(namespace="n" * namespace_length), "m" * length
        assert object_name(name) == name
        if names_fit(name, cluster.namespace):
            cluster.deploy(name=name)
            assert cluster.service["metadata"]["name"] == name
        else:
            with pytest.raises(InputError, match="63 characters"):
                cluster.deploy(name=name)
            assert cluster.service is None


@pytest.mark.parametrize(
    ("settings", "remedies"),
    [
        ({"name": "m" * 49}, ["NAME of at most 48"]),
        ({"name": "m" * 40, "namespace": "n" * 20}, ["NAME of at most 32", "NAMESPACE of at most 12"]),
    ],
)
def test_a_long_name_is_refused_before_the_build_and_only_for_kserve(settings, remedies):
    settings = {"model": "resnet50", "registry": "team", **settings}
    deploy.check(from_keywords(settings))
    with pytest.raises(InputError) as raised:
        deploy.check(from_keywords(settings | {"kserve": True}))
    assert all(remedy in raised.value.remedy for remedy in remedies)


def test_the_drain_ends_inside_the_grace_period():
    pod = manifests.objects(workload(kserve=True))[0]["spec"]["predictor"]
    pause = pod["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert pause + Config().drain_timeout + 5 <= pod["terminationGracePeriodSeconds"]
