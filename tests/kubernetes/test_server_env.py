import logging

import pytest

from tests.kubernetes.workloads import container, mebibytes, read, rendered
from torchcrate.builder.errors import InputError
from torchcrate.serving.server.config import Config
from torchcrate.serving.server.memory import WORKER_BYTES

SPEED_UPS = "TORCHCRATE_SPEED_UPS=default,cuda-graphs"


@pytest.mark.parametrize(
    "written",
    [
        f"{SPEED_UPS}, TORCHCRATE_MAX_QUEUE=32",
        f"[TORCHCRATE_MAX_QUEUE=32, '{SPEED_UPS}']",
        "{TORCHCRATE_MAX_QUEUE: 32, TORCHCRATE_SPEED_UPS: 'default,cuda-graphs'}",
        """'{"TORCHCRATE_MAX_QUEUE": 32, "TORCHCRATE_SPEED_UPS": "default,cuda-graphs"}'""",
    ],
)
def test_each_form_reaches_the_server_with_its_commas(tmp_path, written):
    (file := tmp_path / "torchcrate.yaml").write_text(f"server_env: {written}\n")
    variables = container(server_env=dict(read(file=file).server_env))["env"]
    config = Config.read({variable["name"]: variable["value"] for variable in variables})
    assert (config.speed_ups, config.max_queue) == (("default", "cuda-graphs"), 32)


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        ("debug", "Give KEY=VALUE"),
        ("A=1,A=2", "two values"),
        ("A=1 B=2", "not clear where"),
        ("A=1,http_proxy=b", "not clear where"),
        ("A B=1", "only letters"),
        ("TORCHCRATE_MAX_QUEUE=0", "whole number from 1"),
        ("TORCHCRATE_MAX_QUEUE=", "is empty"),
        ("TORCHCRATE_MAX_QUEU=4", "Did you mean TORCHCRATE_MAX_QUEUE"),
        ("MAX_QUEUE=4", "Did you mean TORCHCRATE_MAX_QUEUE"),
        ("TORCHCRATE_DEVICE=cpu", "Set GPUS"),
        ("TORCHCRATE_HOST=127.0.0.1", "The probes"),
        ("TORCHCRATE_PORT=0", "port from 1024"),
        ("TORCHCRATE_GRPC_PORT=9000", "without GRPC=1"),
    ],
)
def test_what_the_pod_could_not_follow_is_refused(value, problem):
    with pytest.raises(InputError, match=problem):
        read({"server_env": value})


def test_other_settings_keep_their_variables():
    with pytest.raises(InputError, match="same port"):
        read({"server_env": "TORCHCRATE_PORT=8081", "grpc": True})
    with pytest.raises(InputError, match="KSERVE=1 sets TORCHCRATE_SERVED_NAME"):
        read({"server_env": "TORCHCRATE_SERVED_NAME=a", "kserve": True})


@pytest.mark.parametrize(
    "value",
    [
        "A=1,TORCHCRATE_TOKEN=open,sesame",
        '{"hf_token": "sesame"}',
        {"AWS_SECRET_ACCESS_KEY": "sesame"},
        "DATABASE=postgres://me:sesame@db.example.com",
    ],
)
def test_a_secret_is_refused_and_never_shown(caplog, value):
    with caplog.at_level(logging.INFO, "torchcrate"), pytest.raises(InputError, match="in clear") as refused:
        read({"server_env": value})
    assert "SERVER_ENV=" in caplog.text
    assert "sesame" not in caplog.text + str(refused.value)


def test_other_variables_pass_as_text():
    variables = container(server_env="TOKENIZERS_PARALLELISM=$(HOME)")["env"]
    assert {"name": "TOKENIZERS_PARALLELISM", "value": "$$(HOME)"} in variables


def test_the_ports_probes_and_grace_period_follow():
    moved = "TORCHCRATE_PORT=9000,TORCHCRATE_GRPC_PORT=9001,TORCHCRATE_DRAIN_TIMEOUT=300"
    made = rendered(server_env=moved, grpc=True, prometheus=True)
    pod = made["Deployment"]["spec"]["template"]
    [server] = pod["spec"]["containers"]
    assert {port["name"]: port["containerPort"] for port in server["ports"]} == {"http": 9000, "grpc": 9001}
    assert {server[f"{kind}Probe"]["httpGet"]["port"] for kind in ("startup", "readiness", "liveness")} == {
        9000
    }
    assert [item["value"] for item in server["env"] if item["name"] == "TORCHCRATE_GRPC_PORT"] == ["9001"]
    assert pod["metadata"]["annotations"]["prometheus.io/port"] == "9000"
    assert pod["spec"]["terminationGracePeriodSeconds"] == 315
    assert made["Service"] == rendered(grpc=True)["Service"]


@pytest.mark.parametrize(
    ("variable", "more"),
    [
        ("TORCHCRATE_BUFFER_MB=2560", 2048),
        ("TORCHCRATE_DECODE_MEMORY_MB=4096", 3072),
        ("TORCHCRATE_INSTANCES=11", 10 * 3 * 97),
        ("TORCHCRATE_WORKERS=13", 10 * WORKER_BYTES >> 20),
    ],
)
def test_the_memory_limit_follows(variable, more):
    usual, raised = (container(**given)["resources"]["limits"] for given in ({}, {"server_env": variable}))
    assert mebibytes(raised["memory"]) >= mebibytes(usual["memory"]) + more


@pytest.mark.parametrize(
    ("settings", "workers"),
    [
        ({}, 3),
        ({"cpu": "500m"}, 1),
        ({"cpu": "6500m"}, 5),
        ({"cpu": "8.5", "server_env": "TORCHCRATE_THREADS=5"}, 4),
        ({"gpus": 0}, 1),
        ({"gpus": 0, "server_env": "TORCHCRATE_WORKERS=2"}, 2),
    ],
)
def test_the_workers_follow_the_cpu_limit_and_never_the_node(settings, workers):
    variables = container(**settings)["env"]
    assert [item["value"] for item in variables if item["name"] == "TORCHCRATE_WORKERS"] == [str(workers)]
