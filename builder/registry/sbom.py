"""An image's CycloneDX bill of materials. The same image always gives the same document."""

import uuid
from typing import Any
from urllib.parse import quote, urlencode

from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression
from packaging.utils import canonicalize_name

from torchcrate import __version__
from torchcrate.builder import cache
from torchcrate.builder.image.types import Base, Image, SystemPackage, Wheel
from torchcrate.serving.folder import ModelFolder

MEDIA_TYPE = "application/vnd.cyclonedx+json"

Component = dict[str, Any]


def of(image: Image, digest: str) -> dict[str, Any]:
    name = image.reference.repository.rpartition("/")[2]
    purl = f"pkg:oci/{name}@{quote(digest)}?{urlencode({'repository_url': image.reference.name})}"
    components = [
        _model(image.export.folder),
        {"type": "application", "bom-ref": "torchcrate", "name": "torchcrate", "version": __version__},
        *map(_wheel, image.wheels),
        *_system(image.base),
    ]
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "serialNumber": uuid.uuid5(uuid.NAMESPACE_URL, purl).urn,
        "version": 1,
        "metadata": {
            "tools": {"components": [{"type": "application", "name": "torchcrate", "version": __version__}]},
            "component": _package("container", image.reference.name, digest, purl),
        },
        "components": components,
        "dependencies": [{"ref": purl, "dependsOn": [component["bom-ref"] for component in components]}],
    }


def _package(kind: str, name: str, version: str, purl: str) -> Component:
    return {"type": kind, "bom-ref": purl, "name": name, "version": version, "purl": purl}


def _hashes(sha256: str) -> list[dict[str, str]]:
    return [{"alg": "SHA-256", "content": sha256}]


def _properties(**values: str | None) -> list[dict[str, str]]:
    named = {f"torchcrate:{name.replace('_', '-')}": value for name, value in values.items()}
    return [{"name": name, "value": value} for name, value in named.items() if value]


def _licence(text: str) -> dict[str, Any]:
    try:
        spdx = canonicalize_license_expression(text)
    except InvalidLicenseExpression:
        return {"license": {"name": text}}
    is_one_listed = " " not in spdx and not spdx.startswith(("LicenseRef", "(")) and not spdx.endswith("+")
    return {"license": {"id": spdx}} if is_one_listed else {"expression": spdx}


def _model(folder: ModelFolder) -> Component:
    info = folder.info
    return {
        "type": "machine-learning-model",
        "bom-ref": "model",
        "name": info.name,
        "version": info.weights.sha256[:12],
        "hashes": _hashes(cache.file_sha256(folder.model_file)),
        "licenses": [_licence(info.weights.licence or "unknown")],
        "modelCard": {"modelParameters": {"task": info.task}},
        "properties": _properties(
            file=info.file,
            format=info.format,
            precision=info.precision,
            weights_source=info.weights.source,
            weights_sha256=info.weights.sha256,
            hooks_sha256=info.hooks.sha256 if info.hooks else None,
        ),
    }


def _wheel(wheel: Wheel) -> Component:
    purl = f"pkg:pypi/{canonicalize_name(wheel.name)}@{quote(wheel.version)}"
    return {
        **_package("library", wheel.name, wheel.version, purl),
        "hashes": _hashes(wheel.sha256),
        "properties": _properties(file=wheel.file),
    }


def _system(base: Base) -> list[Component]:
    vendor, _, release = base.distribution.partition("-")
    kind = "deb" if vendor in ("debian", "ubuntu") else "generic"

    def package(item: SystemPackage) -> Component:
        qualifiers = urlencode({"arch": item.architecture, "distro": base.distribution})
        purl = f"pkg:{kind}/{quote(vendor)}/{quote(item.name)}@{quote(item.version)}?{qualifiers}"
        return _package("library", item.name, item.version, purl)

    system = {
        "type": "operating-system",
        "bom-ref": "base",
        "name": vendor,
        "version": release,
        "properties": _properties(base_image=base.name, base_digest=base.digest, base_origin=base.origin),
    }
    python = {"type": "platform", "bom-ref": "python", "name": "python", "version": base.python}
    return [system, python, *map(package, base.packages)]
