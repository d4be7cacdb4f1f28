"""The objects that KUBE_PATCH adds. An annotation lists them, so that they are found without the patch."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torchcrate.builder import progress
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.kubernetes import patch_file
from torchcrate.builder.kubernetes.kubectl import Cluster
from torchcrate.builder.kubernetes.workload import Object
from torchcrate.builder.kubernetes.yaml_text import to_yaml
from torchcrate.builder.settings.deploy import DeploySettings

ANNOTATION = "torchcrate.dev/added"
_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_ADDRESS = re.compile(r"[a-z][-a-z0-9.]*/[^/\s]+")
# What a pod can name, and does not start without.
_USED_BY_PODS = ("ServiceAccount", "ConfigMap", "ResourceClaimTemplate", "SecretProviderClass")


def _address(api_version: str, kind: str, name: str) -> str:
    """As kubectl takes it, such as ingress.networking.k8s.io/resnet50."""
    group = api_version.rpartition("/")[0]
    return f"{kind.lower()}{'.' if group else ''}{group}/{name}"


def address(item: Object) -> str:
    return _address(item["apiVersion"], item["kind"], item["metadata"]["name"])


def record(own: Iterable[Object], added: Iterable[Object]) -> None:
    """On each of torchcrate's own objects, in case one of them is deleted by hand."""
    if listed := " ".join(sorted(set(map(address, added)))):
        for item in own:
            item["metadata"].setdefault("annotations", {})[ANNOTATION] = listed


def recorded(own: Iterable[Object]) -> set[str]:
    listed = " ".join(item["metadata"].get("annotations", {}).get(ANNOTATION, "") for item in own)
    return set(filter(_ADDRESS.fullmatch, listed.split()))


def planned(cluster: Cluster, name: str, settings: DeploySettings) -> set[str]:
    """The addresses of what the patch will add, if this cluster can hold it in a namespace."""
    added = [document for document in patch_file.read(name, settings) if not document.is_patch]
    for api, kind in sorted({(document.api_version, document.kind) for document in added}):
        served = [found for found in _resources(cluster, api) if found["kind"] == kind]
        if not served:
            raise InputError(
                f"KUBE_PATCH adds a {kind} of {api}, and context {cluster.context} has no such kind.",
                "Check its spelling, or install the operator that defines it.",
            )
        if not served[0]["namespaced"]:
            raise InputError(
                f"KUBE_PATCH adds a {kind}, which belongs to the whole cluster and not to one model.",
                "Create it with kubectl, and only refer to it in the patch.",
            )
    return {_address(document.api_version, document.kind, document.name) for document in added}


def _resources(cluster: Cluster, api_version: str) -> list[Object]:
    path = f"/{'apis' if '/' in api_version else 'api'}/{api_version}"
    try:
        listed = cluster.run("get", f"--raw={path}", problem=f"Cannot list the kinds of {api_version}")
    except StepError as error:
        if "(NotFound)" in error.problem:
            return []
        raise
    return list(json.loads(listed.stdout).get("resources", []))


def find(cluster: Cluster, addresses: Iterable[str]) -> list[Object]:
    found = []
    for each in sorted(set(addresses)):
        try:
            found += cluster.get(each)
        except StepError as error:
            # A kind that was uninstalled took its objects with it.
            if "doesn't have a resource type" not in error.problem:
                raise
    return found


@contextmanager
def created_temporarily(cluster: Cluster, objects: list[Object]) -> Iterator[None]:
    """Let a pod run before the first deploy: create what it may need and the cluster lacks, for a while."""
    missing = [
        item for item in objects if item["kind"] in _USED_BY_PODS and not find(cluster, [address(item)])
    ]
    made = []
    try:
        for item in missing:
            cluster.run(
                "create", "--filename=-", stdin=to_yaml([item]), problem=f"Cannot create {address(item)}"
            )
            made.append(address(item))
        yield
    finally:
        _remove_temporary(cluster, made)


def _remove_temporary(cluster: Cluster, made: list[str]) -> None:
    """Never raises, since that would hide the verdict. What a deploy has applied meanwhile is its own now."""
    try:
        for item in find(cluster, made):
            if _APPLIED not in item["metadata"].get("annotations", {}):
                what = address(item)
                cluster.run("delete", what, "--ignore-not-found", problem=f"Cannot remove {what}")
    except StepError as error:
        progress.warn(
            "%s\nTo remove what the check made: %s", error.problem, cluster.command("delete", *made)
        )
