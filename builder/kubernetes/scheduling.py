"""Whether the scheduler could ever put a pod on a node, however busy the node is now."""

from collections.abc import Mapping

from torchcrate.builder.kubernetes.workload import Object


def with_runtime_class(spec: Object, runtime_class: Object) -> Object:
    """The pod as the API server would admit it."""
    rules = runtime_class.get("scheduling") or {}
    return spec | {
        "nodeSelector": (spec.get("nodeSelector") or {}) | rules.get("nodeSelector", {}),
        "tolerations": [*(spec.get("tolerations") or []), *rules.get("tolerations", [])],
    }


def accepts(node: Object, spec: Object, resource: str, count: int) -> bool:
    """`spec` is the pod's, which asks for `count` of `resource`."""
    name, labels = node["metadata"]["name"], node["metadata"].get("labels") or {}
    offered = str(node.get("status", {}).get("allocatable", {}).get(resource, "0"))
    affinity = (spec.get("affinity") or {}).get("nodeAffinity") or {}
    terms = (affinity.get("requiredDuringSchedulingIgnoredDuringExecution") or {}).get("nodeSelectorTerms")
    taints = [t for t in node.get("spec", {}).get("taints") or [] if t["effect"] != "PreferNoSchedule"]
    return (
        # A quantity with a suffix is at least 1k.
        (not offered.isdecimal() or int(offered) >= count)
        and not node.get("spec", {}).get("unschedulable")
        and spec.get("nodeName", name) == name
        and (spec.get("nodeSelector") or {}).items() <= labels.items()
        and (not terms or any(_term_holds(term, name, labels) for term in terms))
        and all(any(_tolerates(each, taint) for each in spec.get("tolerations") or []) for taint in taints)
    )


def _term_holds(term: Object, name: str, labels: Mapping[str, str]) -> bool:
    results = [_holds(rule, labels) for rule in term.get("matchExpressions") or []]
    results += [_holds(rule, {"metadata.name": name}) for rule in term.get("matchFields") or []]
    return bool(results) and all(results)


def _holds(rule: Object, labels: Mapping[str, str]) -> bool:
    value, values = labels.get(rule.get("key", "")), list(map(str, rule.get("values") or []))
    operator = str(rule.get("operator"))
    if operator in ("Gt", "Lt"):
        try:
            excess = int(value or "") - int(values[0])
        except (ValueError, IndexError):
            return False
        return excess > 0 if operator == "Gt" else excess < 0
    if operator in ("Exists", "DoesNotExist"):
        return (value is not None) == (operator == "Exists")
    return (value in values) == (operator == "In")


def _tolerates(toleration: Object, taint: Object) -> bool:
    same = all(toleration.get(key) in (None, "", taint[key]) for key in ("key", "effect"))
    any_value = toleration.get("operator") == "Exists"
    return same and (any_value or toleration.get("value", "") == taint.get("value", ""))
