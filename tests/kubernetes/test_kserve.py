"""KServe's controller is not installed here: the test turns the predictor into a Deployment itself."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.kubernetes.namespace import eventually

pytestmark = pytest.mark.cluster

RESOURCE = "inferenceservices.serving.kserve.io"
DEFINITION = f"""
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {{name: {RESOURCE}}}
spec:
  group: serving.kserve.io
  scope: Namespaced
  names: {{kind: InferenceService, plural: inferenceservices}}
  versions:
  - name: v1beta1
    served: true
    storage: true
    schema: {{openAPIV3Schema: {{type: object, x-kubernetes-preserve-unknown-fields: true}}}}
"""


def reconcile(namespace):
    [service] = eventually(lambda: namespace.get(RESOURCE)["items"])
    pod = service["spec"]["predictor"]
    labels = pod.pop("labels")
    owner = {key: service[key] for key in ("apiVersion", "kind")}
    owner |= {key: service["metadata"][key] for key in ("name", "uid")}
    del pod["maxReplicas"]
    spec = {
        "replicas": pod.pop("minReplicas"),
        "strategy": pod.pop("deploymentStrategy"),
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels, "annotations": pod.pop("annotations")}, "spec": pod},
    }
    metadata = {"name": "tiny-predictor", "labels": service["metadata"]["labels"], "ownerReferences": [owner]}
    deployment = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec}
    namespace.kubectl("create", "--filename=-", stdin=json.dumps(deployment))
    namespace.kubectl("rollout", "status", "deployment/tiny-predictor", "--timeout=300s")


def test_an_inference_service_replaces_the_deployment(throwaway, namespace, tiny):
    assert (
        "KServe is not installed"
        in namespace.torchcrate("deploy", "--image", tiny, "--kserve", status=2).stderr
    )
    namespace.kubectl("create", "--filename=-", stdin=DEFINITION)
    namespace.kubectl("wait", "--for=condition=Established", f"crd/{RESOURCE}")
    namespace.torchcrate("deploy", "--image", tiny)

    with ThreadPoolExecutor() as pool:
        deploying = pool.submit(
            namespace.torchcrate, "deploy", "--image", tiny, "--kserve", "--rollout-deadline=2m"
        )
        reconcile(namespace)
        assert not deploying.done()
        ready = json.dumps({"status": {"conditions": [{"type": "Ready", "status": "True"}]}})
        namespace.kubectl("patch", RESOURCE, "tiny", "--type=merge", "--patch", ready)
        assert "tiny is ready" in deploying.result().stdout

    assert namespace.objects() == ["deployment.apps/tiny-predictor"]
    assert "Removed inferenceservice/tiny from" in namespace.torchcrate("undeploy", "--name", "tiny").stdout
    assert namespace.get(RESOURCE)["items"] == []
