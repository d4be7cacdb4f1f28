"""Reading KUBE_PATCH: which of its documents change torchcrate's objects, and which add others."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

import yaml

from torchcrate.builder.errors import InputError
from torchcrate.builder.kubernetes.workload import API_VERSIONS, kinds_made
from torchcrate.builder.nesting import written_size
from torchcrate.builder.settings.deploy import DeploySettings
from torchcrate.builder.settings.file import MAX_FILE_BYTES, refuse_oversized
from torchcrate.builder.text import read_text

# Stands for the objects' name, so that one file serves every model.
NAME = "$(TORCHCRATE_NAME)"

# A document in one of these is meant for torchcrate's own objects, whatever its kind.
_OWN_GROUPS = ("apps", "autoscaling", "policy")
# They outlive a deploy, and the next one without the patch would delete them.
_NEVER_ADDED = ("Secret", "PersistentVolumeClaim", "Namespace")
# Kustomize's own files and lists of objects are not objects.
_TYPE = re.compile(
    r"(?!kustomize\.config\.k8s\.io/)(?:[-a-z0-9.]+/)?v[a-z0-9]+ [A-Za-z][A-Za-z0-9]*(?<!List)"
)
_FORMS = (
    "Write each document as a Kubernetes object with apiVersion, kind and metadata.name, or as a JSON patch "
    "with `target: {kind: Deployment}` and `patch:`. docs/kube-patch.md has examples."
)


@dataclass(frozen=True)
class Document:
    """The text is the user's own YAML, since Kubernetes reads some plain words otherwise than PyYAML."""

    text: str
    api_version: str
    kind: str
    name: str
    is_patch: bool


def read(name: str, settings: DeploySettings) -> list[Document]:
    """Kustomize passes over a patch whose target is missing, so each is matched here."""
    documents = []
    for path in settings.kube_patch:
        nodes = _compose(path)
        if not nodes:
            raise InputError(f"KUBE_PATCH: {path} has no patch in it.", _FORMS)
        for node in nodes:
            _fill_in(node, name)
            try:
                documents.append(_document(node, name, settings))
            except InputError as error:
                place = f"KUBE_PATCH: line {node.start_mark.line + 1} of {path}"
                raise InputError(f"{place} {error.problem}", error.remedy) from None
    return documents


def _compose(path: Path) -> list[yaml.Node]:
    try:
        nodes = list(yaml.compose_all(read_text(path, MAX_FILE_BYTES), yaml.SafeLoader))
    except (yaml.YAMLError, RecursionError) as error:
        said = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise InputError(f"KUBE_PATCH: {path} is not valid YAML: {said}", _FORMS) from error
    refuse_oversized(str(path), written_size(nodes, lambda n: n.value if isinstance(n, yaml.Node) else n))
    return [node for node in nodes if not node.tag.endswith(":null")]


def _scalars(node: yaml.Node) -> Iterator[yaml.ScalarNode]:
    if isinstance(node, yaml.ScalarNode):
        yield node
        return
    for item in node.value:
        for child in item if isinstance(item, tuple) else [item]:
            yield from _scalars(child)


def _fill_in(node: yaml.Node, name: str) -> None:
    for scalar in _scalars(node):
        # Kustomize would write a bare date back with a time of day.
        if NAME in scalar.value or scalar.tag.endswith(":timestamp"):
            scalar.value, scalar.style = scalar.value.replace(NAME, name), '"'
            scalar.tag = "tag:yaml.org,2002:str"


def _fields(node: yaml.Node | None) -> dict[str, yaml.Node]:
    return {str(key.value): value for key, value in node.value} if isinstance(node, yaml.MappingNode) else {}


def _words(node: yaml.Node | None) -> dict[str, str]:
    return {key: value.value for key, value in _fields(node).items() if isinstance(value, yaml.ScalarNode)}


def _document(node: yaml.Node, name: str, settings: DeploySettings) -> Document:
    fields = _fields(node)
    if fields.keys() == {"target", "patch"}:
        return _json_patch(fields["target"], fields["patch"], name, settings)
    head, metadata = _words(node), _words(fields.get("metadata"))
    api, kind, called = head.get("apiVersion"), head.get("kind"), metadata.get("name")
    if not (api and kind and called) or not _TYPE.fullmatch(f"{api} {kind}"):
        raise InputError("is neither a patch nor an object to add.", _FORMS)
    if metadata.get("namespace", settings.namespace) != settings.namespace:
        raise InputError(
            f"has namespace {metadata['namespace']}, and NAMESPACE is {settings.namespace or 'not set'}.",
            "Leave it out: every object goes into the model's namespace.",
        )
    document = Document(yaml.serialize(node), api, kind, called, _is_patch(api, kind))
    if document.is_patch:
        _require_match(document, name, settings)
    elif kind in _NEVER_ADDED:
        raise InputError(
            f"would add a {kind}, which `undeploy` would then delete with all that it holds.",
            "Create it with kubectl, and only refer to it in the patch.",
        )
    return document


def _json_patch(target: yaml.Node, patch: yaml.Node, name: str, settings: DeploySettings) -> Document:
    words = _words(target)
    if "kind" not in words or not _fields(target).keys() <= {"kind", "name"}:
        raise InputError("has a target that is not a kind, or a kind and a name.", _FORMS)
    if not isinstance(patch, yaml.SequenceNode) or not patch.value:
        raise InputError("has no list of operations under `patch`.", "Give each its op, path and value.")
    # Kustomize takes text that opens with a bracket for JSON.
    patch.flow_style = False
    kind = words["kind"]
    document = Document(
        yaml.serialize(patch), API_VERSIONS.get(kind, ""), kind, words.get("name", name), True
    )
    _require_match(document, name, settings)
    return document


def _is_patch(api: str, kind: str) -> bool:
    """A misspelt kind must not pass for an object to add."""
    if kind in (*API_VERSIONS, "Pod") or api.partition("/")[0] in _OWN_GROUPS:
        return True
    return api in API_VERSIONS.values() and bool(get_close_matches(kind, API_VERSIONS, cutoff=0.8))


def _require_match(patch: Document, name: str, settings: DeploySettings) -> None:
    made = [(API_VERSIONS[kind], kind, name) for kind in kinds_made(settings)]
    if (wanted := (patch.api_version, patch.kind, patch.name)) not in made:
        raise InputError(
            f"matches nothing: it patches {' '.join(wanted).strip()}.",
            f"These settings make {', '.join(map(' '.join, made))}. {NAME} stands for the name.",
        )
