"""`manifests`, `deploy` and `undeploy`."""

from collections.abc import Sequence

from torchcrate.builder.cli import console
from torchcrate.builder.cli.options import DEPLOY, command, single
from torchcrate.builder.settings import Settings


@command(*DEPLOY)
def manifests_command(variants: Sequence[Settings], as_json: bool) -> None:
    """Print the Kubernetes manifests, with the image by digest. Never pushes."""
    from torchcrate.builder.kubernetes import manifests
    from torchcrate.builder.kubernetes.workload import warn_of_surprises
    from torchcrate.builder.workflows import deploy

    chosen = deploy.resolve(single(variants), may_push=False)
    warn_of_surprises(chosen.workload)
    objects = manifests.objects(chosen.workload)
    console.result(manifests.to_yaml(objects).rstrip("\n"), chosen.details | {"manifests": objects}, as_json)


@command(*DEPLOY)
def deploy_command(variants: Sequence[Settings], as_json: bool) -> None:
    """Push, apply the manifests and wait for the rollout; go back if it fails."""
    from torchcrate.builder.kubernetes import manifests, release
    from torchcrate.builder.kubernetes.kubectl import Cluster
    from torchcrate.builder.kubernetes.workload import warn_of_surprises
    from torchcrate.builder.workflows import deploy

    settings = single(variants)
    deploy.check(settings)
    cluster = Cluster.choose(settings.deploy)
    console.say(f"Deploying to {cluster}.", "bold")
    if settings.model.model:
        release.check(cluster, deploy.name_of(settings), settings.deploy)
    chosen = deploy.resolve(settings, may_push=True)
    workload = chosen.workload
    warn_of_surprises(workload)
    ready = release.deploy(cluster, workload)
    pods = "1 pod" if ready == 1 else f"{ready} pods"
    console.result(
        f"{workload.name} is ready in {cluster}: {pods} of {workload.image}",
        chosen.details | {"context": cluster.context, "namespace": cluster.namespace, "ready": ready},
        as_json,
    )
    service = f"service/{workload.name}{'-predictor' if settings.deploy.kserve else ''}"
    forward = cluster.command("port-forward", service, f"8080:{manifests.SERVICE_PORT}")
    console.say(f"To reach it on http://127.0.0.1:8080/ from here: {forward}")


@command(*DEPLOY)
def undeploy_command(variants: Sequence[Settings], as_json: bool) -> None:
    """Remove what `deploy` made for MODEL, NAME or IMAGE, and nothing else."""
    from torchcrate.builder.kubernetes import release
    from torchcrate.builder.kubernetes.kubectl import Cluster
    from torchcrate.builder.workflows import deploy

    settings = single(variants)
    name = deploy.name_of(settings)
    cluster = Cluster.choose(settings.deploy)
    removed = release.undeploy(cluster, name)
    console.result(
        f"Removed {', '.join(removed)} from {cluster}"
        if removed
        else f"Nothing to remove: torchcrate has deployed no {name} in {cluster}",
        {"name": name, "context": cluster.context, "namespace": cluster.namespace, "removed": removed},
        as_json,
    )
