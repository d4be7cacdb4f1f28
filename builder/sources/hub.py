"""Weights from Hugging Face. huggingface_hub is slow to import, so a known commit does without it."""

import errno
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchcrate.builder import cache, progress
from torchcrate.builder.errors import InputError, StepError

_REVISIONS = "revisions"
_USUAL_FILES = ("model.safetensors", "pytorch_model.bin")
_WEIGHTS_SUFFIXES = (".safetensors", ".pth", ".pt", ".ckpt", ".bin")


@dataclass(frozen=True)
class Download:
    source: str
    weights: Path
    config: dict[str, Any]
    licence: str | None


def commit_of(repo: str, revision: str | None, pinned: Mapping[str, str]) -> str:
    """A branch or tag is looked up once and then remembered, so that a rerun gives the same model."""
    pin = pinned.get(repo)
    if pin and not revision:
        return pin
    commit = _resolved(repo, revision, pin)
    if pin and commit != pin:
        raise InputError(
            f"The lock file pins {repo} to {pin[:12]}, and its revision {revision} is {commit[:12]}.",
            "Run `torchcrate lock --refresh` with these settings, or leave the revision out.",
        )
    return commit


def pin_of(source: str) -> dict[str, str]:
    """What a lock file keeps of a model's weights: the commit by its repository, if they are the hub's."""
    found = re.fullmatch(r"hf:(.+)@([0-9a-f]{40})", source)
    return {found[1]: found[2]} if found else {}


def _resolved(repo: str, revision: str | None, pin: str | None) -> str:
    if revision and re.fullmatch("[0-9a-f]{40}", revision):
        return revision
    key = cache.key_of(repo, revision or "main")
    # The lock file may be newer than this machine's memory.
    if (known := cache.recall(_REVISIONS, key)) and pin in (None, known):
        return str(known)
    from huggingface_hub import model_info

    with _explained(repo):
        commit = str(model_info(repo, revision=revision, timeout=30).sha)
    cache.remember(_REVISIONS, key, commit)
    return commit


def forget_revisions() -> None:
    """The next run asks Hugging Face again what each branch points to."""
    shutil.rmtree(cache.root() / _REVISIONS, ignore_errors=True)


def generation() -> str:
    """A value that changes whenever the remembered revisions are forgotten."""
    with cache.locked(_REVISIONS):
        if not (value := cache.recall(_REVISIONS, "generation")):
            cache.remember(_REVISIONS, "generation", value := os.urandom(8).hex())
    return str(value)


def fetch(repo: str, commit: str, sha256: str | None = None) -> Download:
    """Download what is not yet in Hugging Face's cache. `sha256` pins the weights file."""
    with _explained(repo):
        name, weights = _weights_file(repo, commit)
        weights = _verified(repo, commit, name, weights, sha256)
        config = _config(repo, commit)
    return Download(f"hf:{repo}@{commit}", weights, config, licence_of(repo, commit))


def file(repo: str, commit: str, name: str) -> Path | None:
    """One file, in the commit's folder in Hugging Face's cache. None if the repository lacks it."""
    with _explained(repo):
        path = _optional(repo, commit, name)
        return _verified(repo, commit, name, path) if path and name.endswith(_WEIGHTS_SUFFIXES) else path


def file_names(repo: str, commit: str) -> list[str]:
    from huggingface_hub import list_repo_files

    key = cache.key_of(repo, commit)
    with _explained(repo):
        names: list[str] = cache.recall("hub-files", key) or list_repo_files(repo, revision=commit)
    cache.remember("hub-files", key, names)
    return names


def licence_of(repo: str, commit: str) -> str | None:
    return _licence(card) if (card := file(repo, commit, "README.md")) else None


def _verified(repo: str, commit: str, name: str, path: Path, sha256: str | None = None) -> Path:
    sha256 = sha256 or _published_sha256(repo, commit, name)
    if not _intact(path, sha256):
        progress.warn("%s of %s is damaged; downloading it again.", name, repo)
        path = _download(repo, commit, name, again=True)
        if not _intact(path, sha256):
            raise StepError(
                f"{name} of {repo} does not have the expected SHA-256.",
                "Check HF_ENDPOINT and any proxy, or give other WEIGHTS or a CHECKPOINT.",
            )
    return path


def _licence(card: Path) -> str | None:
    """As SPDX spells it, where SPDX has it."""
    from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression

    if not (match := re.search(r"^license: *['\"]?([\w.+-]+)", card.read_text("utf-8", "replace"), re.M)):
        return None
    try:
        return canonicalize_license_expression(match[1])
    except InvalidLicenseExpression:
        return match[1]


def _weights_file(repo: str, commit: str) -> tuple[str, Path]:
    for name in _USUAL_FILES:
        if path := _optional(repo, commit, name):
            return name, path
    names = [name for name in file_names(repo, commit) if name.endswith(_WEIGHTS_SUFFIXES)]
    if len(names) != 1:
        raise InputError(
            f"{repo} has no model.safetensors, and {len(names)} other weights files: {', '.join(names[:5])}",
            "Download the one you want, and give it as CHECKPOINT.",
        )
    return names[0], _optional(repo, commit, names[0]) or _download(repo, commit, names[0])


def _config(repo: str, commit: str) -> dict[str, Any]:
    if (path := _optional(repo, commit, "config.json")) is None:
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        path = _download(repo, commit, "config.json", again=True)
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"config.json of {repo} is not a JSON object.", "Choose other WEIGHTS.") from error


def _optional(repo: str, commit: str, name: str) -> Path | None:
    """None if the repository has no such file. Hugging Face's cache remembers that too."""
    from huggingface_hub import errors, try_to_load_from_cache

    if (known := try_to_load_from_cache(repo, name, revision=commit)) is not None:
        return Path(known) if isinstance(known, str) else None
    try:
        return _download(repo, commit, name)
    except errors.LocalEntryNotFoundError:
        raise
    except errors.EntryNotFoundError:
        return None


def _download(repo: str, commit: str, name: str, again: bool = False) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    if not name.endswith(_WEIGHTS_SUFFIXES):
        return Path(hf_hub_download(repo, name, revision=commit, force_download=again))
    with progress.step(f"Downloading {name} of {repo}"):
        return Path(hf_hub_download(repo, name, revision=commit, force_download=again))


def _published_sha256(repo: str, commit: str, name: str) -> str | None:
    """A large file's ETag is its SHA-256. A commit never changes, so the hub is asked once."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    key = cache.key_of(repo, commit, name)
    if (etag := cache.recall("hub-files", key)) is None:
        try:
            etag = get_hf_file_metadata(hf_hub_url(repo, name, revision=commit)).etag or ""
        except Exception as error:  # a filled cache must work offline
            progress.warn("Cannot ask Hugging Face whether %s of %s is whole: %s", name, repo, _said(error))
            return None
        cache.remember("hub-files", key, etag)
    return etag if re.fullmatch("[0-9a-f]{64}", etag) else None


def _intact(path: Path, sha256: str | None) -> bool:
    return sha256 is None or cache.file_sha256(path) == sha256


def _said(error: Exception) -> str:
    return str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def _without_telemetry() -> Iterator[None]:
    """The library reads its variable on import, and a caller of the Python API may have imported it."""
    from huggingface_hub import constants

    before, constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_DISABLE_TELEMETRY, True
    try:
        yield
    finally:
        constants.HF_HUB_DISABLE_TELEMETRY = before


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        with _without_telemetry():
            yield
    except (InputError, StepError):
        raise
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError) as error:
        missing = "revision of" if isinstance(error, errors.RevisionNotFoundError) else "repository as"
        raise InputError(
            f"Hugging Face has no such {missing} {repo}, or does not let you read it.",
            "Check WEIGHTS or MODEL. For a private or gated repository, set HF_TOKEN.",
        ) from error
    # Each major version of huggingface_hub lets another HTTP library's errors through.
    except Exception as error:
        if isinstance(error, OSError) and error.errno and (error.filename or error.errno == errno.ENOSPC):
            raise
        raise StepError(
            f"Cannot download {repo} from Hugging Face: {_said(error)}",
            "Check the network (HF_ENDPOINT names a mirror) and run it again, or give a CHECKPOINT.",
        ) from error
