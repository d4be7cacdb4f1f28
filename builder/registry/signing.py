"""Signing a pushed image with cosign."""

import json
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from torchcrate.builder import process, progress
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.registry import transport
from torchcrate.builder.registry.client import Repository


@dataclass(frozen=True)
class Signer:
    key: str
    public_key: str
    env: dict[str, str] = field(repr=False)

    @classmethod
    def of(cls, key: str | None) -> Self | None:
        """Proves that the key can be read and unlocked."""
        if not key:
            return None
        env = {}
        if "PRIVATE KEY-----" in key:
            # CI jobs often keep the key itself in this variable.
            key, env = "env://COSIGN_KEY", {"COSIGN_KEY": key}
        elif "://" not in key:
            path = Path(key).expanduser().absolute()
            if not path.is_file():
                raise InputError(
                    f"COSIGN_KEY: there is no such file (looked for {path}).",
                    "Check the path; `cosign generate-key-pair` makes a key.",
                )
            key = str(path)
        if not shutil.which("cosign"):
            raise InputError(
                "COSIGN_KEY is set, but cosign is not on PATH.", "Install cosign, or leave COSIGN_KEY out."
            )
        try:
            shown = process.run(
                ["cosign", "public-key", f"--key={key}"],
                problem=f"cosign cannot use the key {key}",
                remedy="Give the private key as COSIGN_KEY, and its password in COSIGN_PASSWORD.",
                env=env,
            )
        except StepError as error:
            raise InputError(error.problem, error.remedy) from error
        return cls(key, shown.stdout, env)

    def sign(self, repository: Repository, digest: str) -> None:
        """Unless this key has signed it already: each signature would be one more referrer."""
        image = f"{repository.name}@{digest}"
        logged = repository.registry.settings.transparency_log
        problem = f"{image} is pushed, but cosign could not sign it, so TAG was not moved to it"
        with progress.step("Signing"), tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            access, env = _access(repository, folder)
            (public := folder / "key.pub").write_text(self.public_key)
            verify = [
                "cosign",
                "verify",
                f"--key={public}",
                f"--insecure-ignore-tlog={json.dumps(not logged)}",
            ]
            if process.run([*verify, *access, image], problem=problem, env=env, check=False).returncode == 0:
                return
            process.run(
                [
                    "cosign",
                    "sign",
                    "--yes",
                    f"--key={self.key}",
                    *([] if logged else _unlogged()),
                    *access,
                    image,
                ],
                problem=problem,
                remedy="Remove the cause and push again; no layer is sent twice.",
                env=env | self.env,
            )


def _unlogged() -> list[str]:
    """cosign 3 takes its log from a configuration that it downloads, unless told not to."""
    usage = process.run(["cosign", "sign", "--help"], problem="cosign does not run")
    has_config = "--use-signing-config" in usage.stdout + usage.stderr
    return ["--tlog-upload=false", *(["--use-signing-config=false"] if has_config else [])]


def _access(repository: Repository, folder: Path) -> tuple[list[str], dict[str, str]]:
    """Flags and variables that give cosign the push's own login and trust, with no secret among them."""
    registry = repository.registry
    flags = ["--allow-http-registry"] if registry.transport.url.scheme == "http" else []
    if authorities := transport.authorities(registry.host, registry.settings.registry_ca):
        (bundle := folder / "ca.pem").write_bytes(b"\n".join(file.read_bytes() for file in authorities))
        flags.append(f"--registry-cacert={bundle}")
    for file in transport.certificate_files(registry.host, "*.cert")[-1:]:
        flags += [f"--registry-client-cert={file}", f"--registry-client-key={file.with_suffix('.key')}"]
    # cosign reads Podman's logins only where Docker has no file at all.
    if login := registry.auth.login:
        (folder / "config.json").symlink_to(login.file.absolute())
    else:
        (folder / "config.json").write_text("{}")
    return flags, {"DOCKER_CONFIG": str(folder)}
