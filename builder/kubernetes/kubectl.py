"""One namespace of one cluster, reached through the user's own kubectl and its logins."""

import json
import shlex
import shutil
from dataclasses import dataclass
from subprocess import CompletedProcess
from typing import Self

from torchcrate.builder import process
from torchcrate.builder.errors import InputError, StepError, did_you_mean
from torchcrate.builder.kubernetes.workload import Object

_ACCESS_REMEDY = "Check that the cluster is running, that you are logged in, and that your role allows this."


@dataclass(frozen=True)
class Cluster:
    """Every call names the context, so switching it in another terminal cannot redirect a running deploy."""

    context: str
    namespace: str

    def __str__(self) -> str:
        return f"namespace {self.namespace} of context {self.context}"

    @classmethod
    def choose(cls, context: str | None = None, namespace: str | None = None) -> Self:
        """Reads the kubeconfig; contacts no cluster."""
        if not shutil.which("kubectl"):
            raise StepError(
                "kubectl is not on PATH.",
                "Install it (https://kubernetes.io/docs/tasks/tools/), or apply the output of "
                "`torchcrate manifests` in another way.",
            )
        shown = process.run(
            ["kubectl", "config", "view", "--output=json"],
            problem="kubectl cannot read its configuration",
            remedy="Mend the file that KUBECONFIG names, or ~/.kube/config.",
        )
        config = json.loads(shown.stdout)
        contexts = {item["name"]: item.get("context") or {} for item in config.get("contexts") or []}
        name = context or config.get("current-context")
        if name not in contexts:
            raise InputError(
                f"kubectl has no context called {name}." if name else "kubectl has no current context.",
                f"{did_you_mean(name or '', contexts)}Set KUBE_CONTEXT to one of: {', '.join(contexts)}."
                if contexts
                else "Log in to a cluster, or set KUBECONFIG to its configuration file.",
            )
        return cls(name, namespace or contexts[name].get("namespace") or "default")

    def command(self, *arguments: str) -> str:
        """For the user to type."""
        return shlex.join(self._words(*arguments))

    def _words(self, *arguments: str) -> list[str]:
        return ["kubectl", f"--context={self.context}", f"--namespace={self.namespace}", *arguments]

    def run(
        self, *arguments: str, problem: str, stdin: str = "", check: bool = True
    ) -> CompletedProcess[str]:
        return process.run(
            self._words("--request-timeout=30s", *arguments),
            problem=f"{problem} in {self}",
            remedy=_ACCESS_REMEDY,
            stdin=stdin,
            check=check,
        )

    def get(self, *what: str) -> list[Object]:
        """Those of the objects that exist."""
        shown = self.run(
            "get", *what, "--ignore-not-found", "--output=json", problem=f"Cannot read {what[0]}"
        )
        found = json.loads(shown.stdout) if shown.stdout.strip() else {"items": []}
        return list(found.get("items", [found]))

    def require_namespace(self) -> None:
        if self.get_if_allowed("namespaces", self.namespace) == []:
            raise InputError(
                f"Context {self.context} has no namespace {self.namespace}.",
                f"Check NAMESPACE, or create it: {self.command('create', 'namespace', self.namespace)}",
            )

    def get_if_allowed(self, *what: str) -> list[Object] | None:
        """None where the user's role does not reach that far, or the cluster has no such kind."""
        try:
            return self.get(*what)
        except StepError as error:
            if "(Forbidden)" in error.problem or "doesn't have a resource type" in error.problem:
                return None
            raise
