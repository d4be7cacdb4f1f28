"""Letting the engine upload an image."""

from contextlib import suppress
from dataclasses import replace

from docker.errors import DockerException

from torchcrate.builder import progress
from torchcrate.builder.image.engine import docker_api
from torchcrate.builder.image.types import Image
from torchcrate.builder.registry import credentials, failures
from torchcrate.builder.registry.client import Repository
from torchcrate.builder.registry.credentials import Login
from torchcrate.builder.registry.failures import RegistryError
from torchcrate.builder.registry.oci import Manifest


def upload(repository: Repository, image: Image, tag: str) -> Manifest:
    """Put the image under `tag`, which must be derived from its content."""
    existing = repository.optional_manifest(tag)
    if existing and existing.is_image(image.id):
        return existing
    with progress.step("Pushing through the engine"):
        _push(repository, image, tag)
    # The engines report the digest in different ways; the registry knows what arrived.
    if manifest := repository.manifest(tag):
        return manifest
    raise RegistryError(
        f"The engine reported no error, but {repository.name} has no tag {tag}.",
        "Check that the engine reaches the same registry under this name.",
    )


def _auth_config(login: Login | None) -> dict[str, str]:
    if login is None:
        return {}
    if login.is_identity_token:
        return {"identitytoken": login.secret}
    return {"username": login.user, "password": login.secret}


def _push(repository: Repository, image: Image, tag: str) -> None:
    auth = repository.registry.auth
    login = auth.login and credentials.find(repository.registry.host, repository.path)
    local = docker_api.connect()
    api, name = local.client.api, image.reference.name
    local.tag(image.id, replace(image.reference, tag=tag))
    try:
        with docker_api.asking(f"push {name}"):
            events = api.push(name, tag, stream=True, decode=True, auth_config=_auth_config(login))
            # Failures arrive as events, under HTTP 200.
            said = next(filter(None, map(docker_api.failure_in, events)), "")
    finally:
        if tag != image.reference.tag:
            with suppress(DockerException, OSError):
                api.remove_image(f"{name}:{tag}")
    if said:
        said = failures.printable(failures.without(auth.secrets, said))
        cause, remedy = failures.explain(None, said, repository.name, login.user if login else None)
        raise RegistryError(f"The engine could not push {name}: {cause} ({said}).", remedy)
