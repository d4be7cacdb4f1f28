import pytest

from tests.kubernetes.workloads import workload
from torchcrate.builder.kubernetes import manifests
from torchcrate.serving.server.config import Config


@pytest.mark.parametrize("kserve", [False, True])
@pytest.mark.parametrize("grpc", [False, True])
def test_the_server_listens_on_the_port_that_the_pod_names(kserve, grpc):
    spec = manifests.objects(workload(grpc=grpc, kserve=kserve))[0]["spec"]
    (container,) = (spec["predictor"] if kserve else spec["template"]["spec"])["containers"]
    config = Config.read({variable["name"]: variable["value"] for variable in container["env"]})
    ports = [(port["name"], port["containerPort"]) for port in container["ports"]]
    assert ports == [("http", 8080), ("grpc", 8081)][: 1 + grpc]
    assert config.grpc_port == dict(ports).get("grpc")


def test_the_service_gets_the_port():
    _, service = manifests.objects(workload(grpc=True))
    ports = [(port["port"], port["targetPort"], port.get("appProtocol")) for port in service["spec"]["ports"]]
    assert ports == [(80, "http", None), (8081, "grpc", "kubernetes.io/h2c")]


def test_a_service_link_is_no_port():
    assert Config.read({"TORCHCRATE_GRPC_PORT": "tcp://10.0.0.1:8081"}).grpc_port is None
