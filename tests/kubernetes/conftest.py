import json
import os
import subprocess
from contextlib import contextmanager

import pytest

from tests.kubernetes import images
from tests.kubernetes.namespace import Namespace, eventually
from tests.support import torchcrate


@pytest.fixture(scope="session")
def context(tmp_path_factory):
    """The named context, copied to a kubeconfig that has no other and no current one."""
    name = os.environ.get("TEST_CONTEXT")
    assert name, "Run these with `make test-cluster`."
    view = ["kubectl", "config", "view", "--minify", "--flatten", "--output=json", "--context", name]
    config = json.loads(subprocess.run(view, check=True, stdout=subprocess.PIPE).stdout)
    file = tmp_path_factory.mktemp("kube") / "config"
    file.touch(0o600)
    file.write_text(json.dumps(config | {"current-context": ""}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", str(file))
        yield name
    file.unlink()


@pytest.fixture(scope="session")
def registry(context):
    from torchcrate.builder.image.engine.docker_api import connect

    prefix = os.environ["TEST_REGISTRY"]
    yield prefix
    engine = connect()
    for name in (name for tag in images.TAGS for name in (tag, f"{prefix}/{tag}")):
        if engine.find(name):
            engine.client.images.remove(name, noprune=True)


@pytest.fixture
def throwaway():
    if not os.environ.get("TEST_CLUSTER_IS_THROWAWAY"):
        pytest.skip("This changes or depends on the node itself, so it runs only on the throwaway cluster.")


@contextmanager
def _namespace(context, folder):
    made = Namespace(context, f"torchcrate-test-{os.urandom(4).hex()}", folder)
    made.kubectl("create", "namespace", made.name)
    try:
        made.kubectl("label", "namespace", made.name, "pod-security.kubernetes.io/enforce=restricted")
        eventually(lambda: made.get("serviceaccounts")["items"])
        yield made
    finally:
        # At once, so that the next test finds the node's CPUs free.
        made.kubectl("delete", "deployments", "--all")
        made.kubectl("delete", "pods", "--all", "--now", "--wait=false")
        made.kubectl("delete", "namespace", made.name, "--wait=false")


@pytest.fixture
def namespace(context, tmp_path):
    """It enforces Pod Security's `restricted` profile."""
    with _namespace(context, tmp_path) as made:
        yield made


@pytest.fixture(scope="session")
def tiny(registry, tmp_path_factory):
    """The pushed reference of a small cpu image."""
    folder = tmp_path_factory.mktemp("tiny")
    return torchcrate("push", *images.TINY, "--registry", registry, cwd=folder).stdout.strip()


@pytest.fixture(scope="session")
def client(context, tiny, tmp_path_factory):
    with _namespace(context, tmp_path_factory.mktemp("client")) as made:
        made.start_client(tiny)
        yield made


@pytest.fixture
def gpu_without_a_device(throwaway, namespace):
    """The node offers a GPU, so the pod is scheduled; but no device plugin hands one over."""

    def offer(count):
        patch = json.dumps(
            {"status": {key: {"nvidia.com/gpu": count} for key in ("capacity", "allocatable")}}
        )
        namespace.kubectl("patch", "node", "throwaway", "--subresource=status", "--type=merge", "-p", patch)

    offer("1")
    yield
    offer("0")
