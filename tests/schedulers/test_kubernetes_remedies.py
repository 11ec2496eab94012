"""Clears a GPU for a reset on a real API server, with the rights of deploy/rbac.yaml."""

import pytest
from lightkube import AsyncClient

from gpu_watchdog.model.actions import ActionError
from gpu_watchdog.model.remedies import GpuWork
from gpu_watchdog.model.snapshot import Owner
from support.kubernetes import GpuOperator

RECORD = "gpu-watchdog/gpuwatchdog.paused"
PAUSED = "paused-for-gpu-reset"


@pytest.fixture
async def watchdog(kube, open_adapter):
    """With n1 cordoned."""
    kube.add_nodes("n1", "n2")
    watchdog = open_adapter(kube.config)
    await watchdog.cordon("n1", "c1", "lost")
    return watchdog


@pytest.fixture
def operator(kube, watchdog):
    return GpuOperator(kube, "n1", "n2")


def marks(kube, node):
    metadata = kube.node(node)["metadata"]
    return metadata["labels"], metadata.get("annotations")


def work(*uids):
    return GpuWork(indices=(0,), owners=tuple(Owner(pid=1, pod_uid=uid) for uid in uids))


async def test_only_the_pods_on_the_gpu_are_evicted_and_waited_for(kube, watchdog):
    daemonset = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "u", "controller": True}
    on_it = work(
        kube.add_pod("asked", "n1"),
        kube.add_pod("never-asked", "n1", limits={}),
        kube.add_pod("protected", "n1"),
        kube.add_pod("daemon", "n1", metadata={"ownerReferences": [daemonset]}),
        kube.add_pod("other-node", "n2"),
        None,
    )
    kube.add_pod("other-gpu", "n1")
    kube.set_disruption_budget("budget", "protected", allowed=0)
    kept = "pod default/protected (kept by a disruption budget)"
    for _ in range(2):
        leaving = ["pod default/asked (terminating)", "pod default/never-asked (terminating)"]
        assert await watchdog.drain_gpus("n1", on_it) == [*leaving, kept]
    kube.set_disruption_budget("budget", "protected", allowed=1)
    await watchdog.drain_gpus("n1", on_it)
    kube.finish_evictions()
    assert await watchdog.drain_gpus("n1", on_it) == []
    assert kube.pods() == {"daemon", "other-node", "other-gpu"}


async def test_nothing_is_touched_after_a_persons_uncordon_or_under_their_cordon(kube, watchdog, operator):
    on_it = work(kube.add_pod("train", "n1"))
    for act in (kube.uncordon, kube.cordon):
        act("n1")
        before = kube.node("n1"), kube.pods()
        assert await watchdog.drain_gpus("n1", on_it) is None
        assert await watchdog.stop_clients("n1") is None
        assert (kube.node("n1"), kube.pods()) == before


async def test_an_uncordon_just_before_the_write_leaves_the_operands_running(kube, watchdog, operator, monkeypatch):
    patch = AsyncClient.patch

    async def late_patch(*arguments):
        kube.uncordon("n1")
        return await patch(*arguments)

    monkeypatch.setattr(AsyncClient, "patch", late_patch)
    assert await watchdog.stop_clients("n1") is None
    assert set(operator.labels("n1").values()) == {"true"}


async def test_the_clients_leave_and_a_later_engine_puts_them_back(kube, watchdog, operator, open_adapter):
    kube.add_pod("train", "n1", spec={"nodeSelector": {"nvidia.com/gpu.deploy.device-plugin": "true"}})
    before = marks(kube, "n1")
    for state in ("running", "terminating"):
        expected = {f"pod gpu-operator/nvidia-{operand}-n1 ({state})" for operand in operator.CLIENTS}
        assert set(await watchdog.stop_clients("n1")) == expected
        operator.sync()
    stopped = kube.node("n1")
    assert await watchdog.stop_clients("n1") == []
    assert kube.node("n1") == stopped
    assert set(operator.pods("n1")) == {"driver", "container-toolkit", "operator-validator", "client"}
    assert set(operator.pods("n2")) == operator.OPERANDS
    assert await open_adapter(kube.config, "other").with_clients_stopped() == []

    later = open_adapter(kube.config)
    assert (await later.with_clients_stopped(), await later.inspect("n1")) == (["n1"], "ours")
    await later.restart_clients("n1")
    assert (marks(kube, "n1"), await later.with_clients_stopped()) == (before, [])


async def test_a_node_with_no_operator_is_not_written_to_and_a_deleted_one_needs_nothing(kube, watchdog):
    before = kube.node("n1")
    assert await watchdog.stop_clients("n1") == []
    await watchdog.restart_clients("n1")
    await watchdog.restart_clients("gone")
    assert kube.node("n1") == before


@pytest.mark.parametrize("undo", ["restart_clients", "release"])
@pytest.mark.parametrize("taken_over", [False, True])
async def test_only_our_own_changes_are_undone_whoever_has_the_cordon(kube, watchdog, operator, undo, taken_over):
    operator.label("n1", {"dcgm": "false", "dra-driver": "true"})
    await watchdog.stop_clients("n1")
    operator.label("n1", {"dcgm-exporter": "false", "dcgm-dra": "true"})
    await watchdog.stop_clients("n1")
    assert (operator.labels("n1")["dcgm-dra"], operator.labels("n1")["dra-driver"]) == (PAUSED, "true")
    if taken_over:
        kube.kubectl("annotate", "node", "n1", "gpu-watchdog/gpuwatchdog.cordon-")
    await getattr(watchdog, undo)("n1")
    off = {operand: value for operand, value in operator.labels("n1").items() if value != "true"}
    assert off == {"dcgm": "false", "dcgm-exporter": "false"}
    assert RECORD not in str(marks(kube, "n1"))
    assert kube.unschedulable() == (set() if undo == "release" and not taken_over else {"n1"})


async def test_a_label_that_a_driver_upgrade_holds_is_put_back_once_that_has_ended(watchdog, operator):
    await watchdog.stop_clients("n1")
    operator.label("n1", {"dcgm": f"{PAUSED}_paused-for-driver-upgrade"})
    assert await watchdog.release("n1") == "free"
    assert operator.labels("n1")["dcgm"].endswith("driver-upgrade")
    assert await watchdog.with_clients_stopped() == ["n1"]
    operator.label("n1", {"dcgm": PAUSED})
    await watchdog.restart_clients("n1")
    assert (set(operator.labels("n1").values()), await watchdog.with_clients_stopped()) == ({"true"}, [])


async def test_a_record_from_a_newer_release_stops_every_write(kube, watchdog, operator):
    kube.kubectl("annotate", "node", "n1", RECORD + '={"version":2}')
    before = kube.node("n1")
    for call in (watchdog.stop_clients, watchdog.restart_clients, watchdog.release):
        with pytest.raises(ActionError, match=f"{RECORD} was edited or is from a newer"):
            await call("n1")
    assert kube.node("n1") == before
