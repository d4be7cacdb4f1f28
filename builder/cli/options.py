"""Turning a function into a command, with a flag for each setting that it reads."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from pydantic.fields import FieldInfo

from torchcrate.builder import progress
from torchcrate.builder.cli import console
from torchcrate.builder.errors import InputError
from torchcrate.builder.settings import Settings
from torchcrate.builder.settings.resolve import DEFAULT_FILE, MATRIX, fields_of, resolve

EXPORT = ("model", "gate", "output")
IMAGE = (*EXPORT, "image")
PUSH = (*IMAGE, "push")
DEPLOY = (*PUSH, "deploy")


class PrefixedOption(click.Option):
    """`--url` is also TORCHCRATE_URL and `make bench URL=...`. A bare URL in the shell is someone else's."""

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        name = str(self.name).upper()
        bare = name == self.envvar or name in os.environ.get("TORCHCRATE_MAKE_ARGUMENTS", "").split()
        values = (os.environ.get(key, "").strip() for key in [f"TORCHCRATE_{name}", *([name] * bare)])
        return next(filter(None, values), None)


def command(
    *groups: str, only: Sequence[str] | None = None, on_cluster: bool = False
) -> Callable[[Callable[..., None]], click.Command]:
    """Use in place of `click.command`. The function gets `as_json`, and `variants` if it names groups.

    `only` limits the settings, and so the flags, to those that are of use. `on_cluster` adds that switch, and
    all else that describes the pod. Those are read only if it is on, so a stray NAMESPACE harms no other run.
    """

    def decorate(function: Callable[..., None]) -> click.Command:
        own = {key: info for key, info in fields_of(*groups).items() if only is None or key in only}
        further = fields_of("check", *DEPLOY) if on_cluster else {}
        fields = own | {key: info for key, info in further.items() if key != "image"}

        def read(flags: dict[str, Any], config: Path | None) -> list[Settings]:
            file = config or (DEFAULT_FILE if DEFAULT_FILE.exists() else None)
            switch = resolve(["check"], flags, os.environ, file)[0] if on_cluster else Settings()
            # Whoever set it counts on a check before TAG moves.
            if on_cluster and os.environ.get("ON_CLUSTER") and not switch.check.model_fields_set:
                progress.warn(
                    "The variable ON_CLUSTER is not read, so nothing is checked in the cluster. Give "
                    "--on-cluster, ON_CLUSTER=1 as an argument of make, or TORCHCRATE_ON_CLUSTER=1."
                )
            unused = [key for key in flags if flags[key] is not None and key not in (*own, "on_cluster")]
            if unused and not switch.check.on_cluster:
                raise InputError(
                    f"--{unused[0].replace('_', '-')} has no use here without --on-cluster.",
                    "Give that too, or leave it out.",
                )
            read_groups, keys = (DEPLOY, None) if switch.check.on_cluster else (groups, only)
            variants = resolve(read_groups, flags, os.environ, file, keys)
            named = (f"CONFIG={config}",) if config else ()
            return [replace(v, check=switch.check, typed=(*named, *v.typed, *switch.typed)) for v in variants]

        @functools.wraps(function)
        def callback(*, verbose: bool, config: Path | None = None, **arguments: Any) -> None:
            with console.showing_progress(verbose):
                if groups:
                    arguments["variants"] = read({key: arguments.pop(key) for key in fields}, config)
                function(**arguments)

        made = click.command(function.__name__.removesuffix("_command"))(callback)
        made.params += [_option(key, info) for key, info in fields.items()]
        if groups:
            kind, text = click.Path(path_type=Path), f"The settings file.  [default: {DEFAULT_FILE}]"
            made.params.append(click.Option(["--config"], type=kind, envvar="TORCHCRATE_CONFIG", help=text))
        made.params += [
            click.Option(["--json", "as_json"], is_flag=True, help="Print each result as a line of JSON."),
            click.Option(["--verbose", "-v"], is_flag=True, help="Show the programs and requests that run."),
        ]
        return made

    return decorate


def _option(key: str, info: FieldInfo) -> click.Option:
    flag = key.replace("_", "-")
    if info.annotation is bool:
        return click.Option([f"--{flag}/--no-{flag}", key], default=None, help=info.description)
    names = [f"--{flag}", *(["--model-name"] if key == "model" else []), key]
    default = "" if info.default in (None, (), {}) else f"  [default: {info.default}]"
    return click.Option(names, metavar="VALUE", help=f"{info.description}{default}")


def single(variants: Sequence[Settings]) -> Settings:
    """For a command that takes no matrix."""
    if len(variants) > 1:
        raise InputError(
            f"This command takes one model, and the settings give {len(variants)} variants.",
            f"Give one value for each of {', '.join(key.upper() for key in MATRIX)}.",
        )
    return variants[0]
