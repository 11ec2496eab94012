"""Reads our marks on a node, and works out the patches that add and remove them. No I/O."""

import hashlib
import re
from datetime import datetime
from typing import Any, Literal, TypeVar

from lightkube.models.core_v1 import NodeCondition, NodeSpec, Taint
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources.core_v1 import Node
from pydantic import BaseModel, Field, ValidationError

from gpu_watchdog.model.actions import ActionError, CordonOwner
from gpu_watchdog.schedulers.kubernetes import Settings, TaintSettings

CONDITION = "GPUUnhealthy"

OPERANDS = tuple(
    f"nvidia.com/gpu.deploy.{operand}"
    for operand in (
        "device-plugin",
        "gpu-feature-discovery",
        "dcgm",
        "dcgm-exporter",
        "dcgm-dra",
        "dcgm-exporter-dra",
        "nvsm",
    )
)
"""The labels that run the GPU Operator's clients of the driver. The DRA plugin stays: no GPU pod can end without it."""
PAUSED = "paused-for-gpu-reset"
"""The operator refills a label that is missing or empty, and "false" could not be told from a person's."""

Patch = dict[str, Any]
Stored = TypeVar("Stored", bound=BaseModel)


class Mark(BaseModel):
    """Stored on the node. It lists what we added, so that a release is exact even after the settings change."""

    version: Literal[1] = 1
    id: str = ""
    labels: dict[str, str] = Field(default_factory=dict)
    taint: TaintSettings | None = None


class Paused(BaseModel):
    """Stored on the node, apart from the cordon's mark, which a person may remove. The values to put back."""

    version: Literal[1] = 1
    labels: dict[str, str] = Field(default_factory=dict)


class Marks:
    def __init__(self, settings: Settings, fleet: str) -> None:
        self._settings = settings
        self.manager = f"gpu-watchdog/{fleet}"
        if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,53}", fleet):
            fleet = hashlib.sha256(fleet.encode()).hexdigest()[:16]  # The name would not fit in a key.
        self.label, self._mark, self._reason = (f"gpu-watchdog/{fleet}.{k}" for k in ("cordoned", "cordon", "reason"))
        self.paused = f"gpu-watchdog/{fleet}.paused"
        """Both a label and an annotation."""

    def owner(self, node: Node) -> CordonOwner:
        marked = self._mark in (_metadata(node).annotations or {})
        if not _spec(node).unschedulable:
            return "lifted" if marked else "free"
        return "ours" if marked and not self._cordoned_by_another(node) else "foreign"

    def _cordoned_by_another(self, node: Node) -> bool:
        """Our mark outlives an uncordon and a new cordon, but the server records who set each field.

        The test is that whoever holds the cordon also wrote the mark or our label, not our name: the server merges old
        entries under another name, and so does a restore from a backup. A new id takes the mark out of such an entry.
        """
        return any(
            "f:unschedulable" in fields.get("f:spec", {})
            and f"f:{self._mark}" not in fields.get("f:metadata", {}).get("f:annotations", {})
            and f"f:{self.label}" not in fields.get("f:metadata", {}).get("f:labels", {})
            for fields in (entry.fieldsV1 or {} for entry in _metadata(node).managedFields or [])
        )

    def read(self, node: Node) -> Mark:
        return _stored(Mark, node, self._mark)

    def outline(self, node: dict[str, Any]) -> dict[str, Any] | None:
        """All that `cordon` reads of a free node, which is a few of its kilobytes. None if it is not free."""
        metadata, spec = node["metadata"], node.get("spec", {})
        if spec.get("unschedulable") or self._mark in metadata.get("annotations", {}):
            return None
        labels = metadata.get("labels", {})
        kept = {
            "resourceVersion": metadata["resourceVersion"],
            "labels": {key: labels[key] for key in (self.label, *self._settings.labels) if key in labels},
            "managedFields": [{}] if metadata.get("managedFields") else [],
        }
        return {"metadata": kept, "spec": {"taints": spec.get("taints")}}

    def cordon(self, node: Node, cordon_id: str, reason: str) -> Patch | None:
        mark = self.read(node)
        if self.owner(node) == "ours":
            if (mark.id, reason) == (cordon_id, (_metadata(node).annotations or {}).get(self._reason)):
                return None
            return _patch(node, self._annotations(mark.model_copy(update={"id": cordon_id}), reason), {}, {})

        labels, taints = _without(mark, node)
        # A label or taint that is already there is someone else's, and stays theirs.
        added = {key: value for key, value in self._settings.labels.items() if key not in labels}
        taint = self._settings.taint
        if taint and any((other.key, other.effect) == (taint.key, taint.effect) for other in taints):
            taint = None
        if taint:
            taints.append(Taint(key=taint.key, value=taint.value or None, effect=taint.effect))
        patch = _patch(
            node,
            self._annotations(Mark(id=cordon_id, labels=added, taint=taint), reason),
            _label_changes(node, labels | added | {self.label: "true"}),
            {"unschedulable": True} | _taint_changes(node, taints),
        )
        if not _metadata(node).managedFields:
            # The server keeps no record of writers on an object that has none yet, so start one.
            fields = {"fieldsType": "FieldsV1", "fieldsV1": {"f:spec": {"f:unschedulable": {}}}}
            entry = {"manager": self.manager, "operation": "Update", "apiVersion": "v1"}
            patch["metadata"]["managedFields"] = [entry | fields]
        return patch

    def release(self, node: Node) -> Patch | None:
        labels, taints = _without(self.read(node), node)
        labels.pop(self.label, None)
        annotations = {key: None for key in (self._mark, self._reason) if key in (_metadata(node).annotations or {})}
        spec = _taint_changes(node, taints) | ({"unschedulable": None} if self.owner(node) == "ours" else {})
        record, operands = self._unpause(node)
        changes = (annotations | record, _label_changes(node, labels) | operands, spec)
        return _patch(node, *changes) if any(changes) else None

    def stop_clients(self, node: Node) -> Patch | None:
        labels = _metadata(node).labels or {}
        running = {key: "true" for key in OPERANDS if labels.get(key) == "true"}
        if not running or self.owner(node) != "ours":
            return None
        record = Paused(labels=_stored(Paused, node, self.paused).labels | running)
        paused = dict.fromkeys(running, PAUSED) | {self.paused: "true"}
        return _patch(node, {self.paused: record.model_dump_json()}, paused, {})

    def restart_clients(self, node: Node) -> Patch | None:
        changes = self._unpause(node)
        return _patch(node, *changes, {}) if any(changes) else None

    def _unpause(self, node: Node) -> tuple[Patch, Patch]:
        """The changes to the annotations and to the labels."""
        labels, old = _metadata(node).labels or {}, _stored(Paused, node, self.paused).labels
        restored: Patch = {key: value for key, value in old.items() if labels.get(key) == PAUSED}
        # A driver upgrade appends to our value, and puts ours back when it ends. Those labels stay on record.
        later = {key: value for key, value in old.items() if labels.get(key, "").startswith(f"{PAUSED}_")}
        record = Paused(labels=later).model_dump_json() if later else None
        if not later and self.paused in labels:
            restored[self.paused] = None
        unchanged = record == (_metadata(node).annotations or {}).get(self.paused)
        return {} if unchanged else {self.paused: record}, restored

    def set_condition(self, node: Node, reason: str, now: datetime) -> Patch | None:
        old, message = _condition(node), f"{self.manager}: {reason}"
        if old and (not self._wrote(old) or (old.status, old.message) == ("True", message)):
            return None
        since = old.lastTransitionTime if old and old.status == "True" else now
        new = {"status": "True", "reason": "GPUFault", "message": message}
        return _condition_patch(node, new | {"lastHeartbeatTime": now, "lastTransitionTime": since})

    def remove_condition(self, node: Node) -> Patch | None:
        """Removed, not set to False: a person may have put the node back with the fault still there."""
        old = _condition(node)
        return _condition_patch(node, {"$patch": "delete"}) if old and self._wrote(old) else None

    def _wrote(self, condition: NodeCondition) -> bool:
        return (condition.message or "").startswith(f"{self.manager}: ")

    def _annotations(self, mark: Mark, reason: str) -> Patch:
        return {self._mark: mark.model_dump_json(exclude_none=True), self._reason: reason}


def _stored(model: type[Stored], node: Node, annotation: str) -> Stored:
    try:
        return model.model_validate_json((_metadata(node).annotations or {}).get(annotation, "{}"))
    except ValidationError:
        problem = f"the annotation {annotation} was edited or is from a newer gpu-watchdog; upgrade, or remove it"
        raise ActionError(problem, permanent=True) from None


def _metadata(node: Node) -> ObjectMeta:
    return node.metadata or ObjectMeta()


def _spec(node: Node) -> NodeSpec:
    return node.spec or NodeSpec()


def _condition(node: Node) -> NodeCondition | None:
    conditions = node.status.conditions if node.status else None
    return next((condition for condition in conditions or [] if condition.type == CONDITION), None)


def _without(mark: Mark, node: Node) -> tuple[dict[str, str], list[Taint]]:
    """The node's labels and taints, less those that are still as we added them."""
    ours = mark.taint and (mark.taint.key, mark.taint.value, mark.taint.effect)
    return (
        {key: value for key, value in (_metadata(node).labels or {}).items() if mark.labels.get(key) != value},
        [taint for taint in _spec(node).taints or [] if (taint.key, taint.value or "", taint.effect) != ours],
    )


def _label_changes(node: Node, wanted: dict[str, str]) -> Patch:
    labels = _metadata(node).labels or {}
    return {key: wanted.get(key) for key in labels | wanted if labels.get(key) != wanted.get(key)}


def _taint_changes(node: Node, wanted: list[Taint]) -> Patch:
    """Taints can only be replaced as a whole, which the precondition makes safe."""
    return {} if wanted == (_spec(node).taints or []) else {"taints": wanted}


def _patch(node: Node, annotations: Patch, labels: Patch, spec: Patch) -> Patch:
    metadata = {"resourceVersion": _metadata(node).resourceVersion, "annotations": annotations, "labels": labels}
    return {"metadata": metadata, "spec": spec}


def _condition_patch(node: Node, condition: Patch) -> Patch:
    return {
        "metadata": {"resourceVersion": _metadata(node).resourceVersion},
        "status": {"conditions": [{"type": CONDITION} | condition]},
    }
