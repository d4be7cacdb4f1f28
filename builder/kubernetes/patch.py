"""Applying KUBE_PATCH with the Kustomize inside kubectl, and checking what comes out."""

import json
import re
import shutil
import tempfile
from pathlib import Path

from torchcrate.builder import cache, process
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.kubernetes import additions, patch_file
from torchcrate.builder.kubernetes.names import REVISION_LABEL, labels
from torchcrate.builder.kubernetes.patch_file import Document
from torchcrate.builder.kubernetes.pod import config_maps_of, pod_of
from torchcrate.builder.kubernetes.workload import Object, Workload
from torchcrate.builder.kubernetes.yaml_text import from_yaml, to_yaml
from torchcrate.serving.server.config import Config


def apply(made: list[Object], workload: Workload) -> list[Object]:
    """torchcrate's objects in their order, patched, and then those that the patch adds."""
    documents = patch_file.read(workload.name, workload.settings)
    found = {additions.address(item): item for item in _kustomize(made, documents)}
    try:
        own = [found.pop(additions.address(item)) for item in made]
    except KeyError as error:
        raise InputError(
            f"KUBE_PATCH removes or renames {error.args[0]}.", "Keep it; NAME names the objects."
        ) from None
    # Kustomize's own order differs between its versions.
    added = [found[address] for address in sorted(found)]
    try:
        for item in added:
            item["metadata"]["labels"] = labels(workload.name) | (item["metadata"].get("labels") or {})
            if workload.settings.namespace:
                item["metadata"]["namespace"] = workload.settings.namespace
        for item in (*own, *added):
            _require_labels(additions.address(item), item["metadata"], workload.name)
            if item["metadata"].get("namespace") != workload.settings.namespace:
                raise InputError("KUBE_PATCH changes an object's namespace.", "Set NAMESPACE instead.")
        _finish_pod(own[0], pod_of(made[0]), added, workload.name)
        additions.record(own, added)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"KUBE_PATCH leaves an object without a part that it needs, or of the wrong type ({error}).",
            "Check the patch's indentation and paths against the output of `manifests` without it.",
        ) from error
    return own + added


def _kustomize(made: list[Object], documents: list[Document]) -> list[Object]:
    if not shutil.which("kubectl"):
        raise StepError(
            "KUBE_PATCH is applied by kubectl, which is not on PATH.",
            "Install it (https://kubernetes.io/docs/tasks/tools/). It needs no cluster for this.",
        )
    patches = [{"target": {"kind": each.kind}, "patch": each.text} for each in documents if each.is_patch]
    # A merged value keeps the quotes of the one that it replaces, which would turn a number into text.
    own = re.sub(r'(?m)^( +maxSurge: )"([0-9]+%)"$', r"\1\2", to_yaml(made))
    resources = "---\n".join([own, *(each.text for each in documents if not each.is_patch)])
    with tempfile.TemporaryDirectory(prefix="torchcrate-patch-") as folder:
        Path(folder, "objects.yaml").write_text(resources, encoding="utf-8")
        kustomization = json.dumps({"resources": ["objects.yaml"], "patches": patches})
        Path(folder, "kustomization.yaml").write_text(kustomization, encoding="utf-8")
        done = process.run(["kubectl", "kustomize", folder], problem="Cannot apply KUBE_PATCH", check=False)
    if done.returncode != 0:
        raise InputError(
            f"Kustomize cannot apply KUBE_PATCH:\n{done.stderr.strip().replace(folder, '.')}",
            "Check the patch against the output of `manifests` without it.",
        )
    return from_yaml(done.stdout)


def _require_labels(what: str, metadata: Object, name: str) -> None:
    if not labels(name).items() <= metadata.get("labels", {}).items():
        raise InputError(
            f"KUBE_PATCH changes the labels by which torchcrate finds {what}.",
            f"Leave {' and '.join(labels(name))} as they are.",
        )


def _finish_pod(owner: Object, unpatched: Object, added: list[Object], name: str) -> None:
    pod = pod_of(owner)
    metadata, spec = pod["metadata"], pod["spec"]
    _require_labels("the pods", metadata, name)
    [server] = unpatched["spec"]["containers"]
    # Kustomize puts a new container first, where KServe and `kubectl logs` expect the server.
    spec["containers"].sort(key=lambda container: container["name"] != server["name"])
    _check_containers(spec, server, owner["kind"])
    if "serviceAccountName" in spec and owner["kind"] == "Deployment":
        # Kubernetes copies the name to this older field, and back from it. Unless `kubectl apply` knows
        # of both, the account stays after the patch is dropped.
        spec["serviceAccount"] = spec["serviceAccountName"]
    if pod != unpatched:
        # A running container does not see a change to its variables, so new data needs new pods.
        data = [(item.get("data"), item.get("binaryData")) for item in config_maps_of(pod, added)]
        metadata["labels"][REVISION_LABEL] = cache.key_of(pod, *data)[:12]


def _check_containers(spec: Object, server: Object, kind: str) -> None:
    remedy = f"The server's container is called {server['name']}, and IMAGE or MODEL gives its image."
    if kind == "InferenceService":
        remedy += " In an InferenceService a list is replaced, not merged, so change it with a JSON patch."
    for container in (*spec["containers"], *spec.get("initContainers", [])):
        if container["name"] != server["name"] and "image" not in container:
            raise InputError(
                f"KUBE_PATCH matches nothing: the pod has no container {container['name']}.", remedy
            )
    patched: Object = next(iter(spec["containers"]), {})
    if any(patched.get(key) != server[key] for key in ("name", "image")):
        raise InputError("KUBE_PATCH replaces the server's container or its image.", remedy)
    was, now = ({item["name"]: item for item in each.get("env", [])} for each in (server, patched))
    for name in Config.variables():
        # The token may come from anywhere but the manifests, since nothing else depends on it.
        if was.get(name) != now.get(name) and not (
            name == "TORCHCRATE_TOKEN" and "valueFrom" in now.get(name, {})
        ):
            raise InputError(
                f"KUBE_PATCH changes {name}, which the pod's memory, ports and probes would not follow.",
                "Set the server's variables with SERVER_ENV, and its token with TOKEN_SECRET.",
            )
