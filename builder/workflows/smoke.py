"""`smoke` with ON_CLUSTER: push the image by digest if needed, and check it in the cluster. No tag moves."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from torchcrate.builder import progress
from torchcrate.builder.errors import InputError
from torchcrate.builder.image.engine import archive, docker_api
from torchcrate.builder.image.metadata import ModelFacts
from torchcrate.builder.reference import Reference, parse_given
from torchcrate.builder.registry import client, inspection
from torchcrate.builder.registry.failures import RegistryError
from torchcrate.builder.registry.upload import Upload
from torchcrate.builder.settings import Settings
from torchcrate.builder.workflows import on_cluster, push


def check_on_cluster(settings: Settings, image: str | None) -> dict[str, Any]:
    """Check `image`, or else the one that the settings build. Give the details for --json."""
    if not image and not settings.model.model:
        raise InputError("Neither IMAGE nor MODEL is set.", "Give an image, or MODEL and REGISTRY.")
    if settings.image.require_gpu and settings.deploy.gpus == 0:
        raise InputError("REQUIRE_GPU is set, and with GPUS=0 the check gets no GPU.", "Leave one out.")
    if not image:
        return push.details(settings, push.push_image(settings, tag=False))
    given = parse_given(image)
    # The settings file may describe a model to build, which this image need not hold.
    settings = replace(settings, model=settings.model.model_copy(update={"model": None}))
    cluster = on_cluster.prepare(settings)
    found = inspection.inspect(given, settings.push)
    facts = ModelFacts.from_labels(found.labels, image)
    if settings.image.require_gpu and facts.device == "cpu":
        raise InputError(f"REQUIRE_GPU is set, and {image} is a cpu image.", "Leave REQUIRE_GPU out.")
    if settings.deploy.grpc:
        on_cluster.require_grpc(found.labels, given)
    workload = on_cluster.workload_of(settings, given, facts)
    on_cluster.refuse_unfit(cluster, workload, settings.push, found.labels)
    if digest := given.digest or found.digest:
        reference = replace(given, tag=None, digest=digest)
    else:
        reference = _push_by_digest(given, found.id, settings)
    proof = on_cluster.prove(cluster, replace(workload, image=reference))
    details = {"artifact": f"/model/{facts.file}", "method": facts.method, "image": image}
    return details | {"reference": str(reference), "on_cluster": proof}


def _push_by_digest(local: Reference, image_id: str, settings: Settings) -> Reference:
    """The engine's image, which the registry's tag of that name need not be."""
    name = local.name if "/" in local.name else f"{push.registry_of(settings)}/{local.name}"
    target, tag = parse_given(name), local.tag or "latest"
    with suppress(RegistryError), client.connect(target, settings.push) as repository:
        if (held := repository.optional_manifest(tag)) and held.is_image(image_id):
            return replace(target, digest=held.digest)
    progress.note("Pushing this machine's %s to %s by digest, with no tag.", local, name)
    with client.connect(target, settings.push, writing=True) as repository:
        content = archive.saved(docker_api.connect(), image_id, "the image")
        manifest, _ = Upload(repository, content, tag, [tag]).finish(tagged=False)
    return replace(target, digest=manifest.digest)
