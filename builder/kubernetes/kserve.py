"""What `deploy` has to ask of the cluster's own KServe."""

from torchcrate.builder import progress
from torchcrate.builder.kubernetes.kubectl import Cluster
from torchcrate.builder.kubernetes.manifests import CLUSTER_LOCAL, KSERVE_MODE, STANDARD
from torchcrate.builder.kubernetes.workload import Object

_STANDARD_BEFORE_0_16 = "RawDeployment"
# Open to every user of the cluster, unlike KServe's own Deployment and CRD.
_SCHEMA = "/openapi/v3/apis/serving.kserve.io/v1beta1"


def adapt(cluster: Cluster, service: Object, before: list[Object]) -> None:
    """Name the deployment mode of `service` as this KServe does, and warn of a route that may stay open.

    No one word serves: 0.15 ignores `Standard`, and 0.16 takes `RawDeployment` but records `Standard`. Both
    then refuse every update, since the annotation differs from the mode in the status.
    """
    deployed = next((item for item in before if item["kind"] == "InferenceService"), {})
    mode = deployed.get("status", {}).get("deploymentMode")
    if mode not in (STANDARD, _STANDARD_BEFORE_0_16):
        mode = _STANDARD_BEFORE_0_16 if _is_before_0_16(cluster) else STANDARD
    service["metadata"]["annotations"][KSERVE_MODE] = mode
    if _is_local(service) and deployed and not _is_local(deployed):
        progress.warn(
            "%s was deployed with a public route, which KServe may leave in place. To be sure that it is "
            "closed, undeploy and deploy again. To keep it, set TORCHCRATE_KSERVE_PUBLIC=1.",
            service["metadata"]["name"],
        )


def _is_local(service: Object) -> bool:
    return bool(CLUSTER_LOCAL.items() <= service["metadata"]["labels"].items())


def _is_before_0_16(cluster: Cluster) -> bool:
    """KServe states no version. The field `storageUris` came in the same release as `Standard`."""
    schema = cluster.run("get", f"--raw={_SCHEMA}", problem="Cannot read KServe's schema", check=False).stdout
    return '"storageUri"' in schema and '"storageUris"' not in schema
