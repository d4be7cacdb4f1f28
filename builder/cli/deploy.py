"""`manifests`, `deploy` and `undeploy`."""

from collections.abc import Sequence

from torchcrate.builder.cli import console, on_cluster
from torchcrate.builder.cli.options import DEPLOY, command, single
from torchcrate.builder.kubernetes import manifests
from torchcrate.builder.kubernetes.yaml_text import to_yaml
from torchcrate.builder.settings import Settings
from torchcrate.builder.workflows import deploy


@command(*DEPLOY)
def manifests_command(variants: Sequence[Settings], as_json: bool) -> None:
    """Print the Kubernetes manifests, with the image by digest. Never pushes."""
    workload, details = deploy.resolve(single(variants))
    objects = manifests.objects(workload)
    console.result(to_yaml(objects).rstrip("\n"), details | {"manifests": objects}, as_json)


@command(*DEPLOY, on_cluster=True)
def deploy_command(variants: Sequence[Settings], as_json: bool) -> None:
    """Push, apply the manifests and wait for the rollout; go back if it fails."""
    settings = single(variants)
    cluster = deploy.choose_cluster(settings)
    console.say(f"Deploying to {cluster}.", "bold")
    details = deploy.deploy(settings, cluster)
    on_cluster.show(details.get("on_cluster"))
    name, pods = details["name"], "1 pod" if details["ready"] == 1 else f"{details['ready']} pods"
    console.result(f"{name} is ready in {cluster}: {pods} of {details['reference']}", details, as_json)
    service = f"service/{name}{'-predictor' if settings.deploy.kserve else ''}"
    forward = cluster.command("port-forward", service, f"8080:{manifests.SERVICE_PORT}")
    console.say(f"To reach it on http://127.0.0.1:8080/ from here: {forward}")


@command(*DEPLOY)
def undeploy_command(variants: Sequence[Settings], as_json: bool) -> None:
    """Remove what `deploy` made for MODEL, NAME or IMAGE, and nothing else."""
    cluster, name, removed = deploy.undeploy(single(variants))
    console.result(
        f"Removed {', '.join(removed)} from {cluster}"
        if removed
        else f"Nothing to remove: torchcrate has deployed no {name} in {cluster}",
        {"name": name, "context": cluster.context, "namespace": cluster.namespace, "removed": removed},
        as_json,
    )
