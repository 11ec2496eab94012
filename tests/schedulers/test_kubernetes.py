"""Cordons and releases on a real API server, with the rights of deploy/rbac.yaml."""

import asyncio
import json
from datetime import UTC, datetime

import pytest
from lightkube import AsyncClient
from structlog.testing import capture_logs

from gpu_watchdog.model.actions import ActionError
from gpu_watchdog.model.snapshot import Owner
from gpu_watchdog.schedulers.kubernetes import Settings as KubernetesSettings
from gpu_watchdog.schedulers.kubernetes import scheduler
from support.parts import eventually

MARK = "gpu-watchdog/gpuwatchdog.cordon"
N1 = "/api/v1/nodes/n1"
EXTRAS = {"taint": {"key": "example.com/gpu", "value": "bad"}, "labels": {"example.com/repair": "gpu"}}
OUR_TAINT = {"key": "example.com/gpu", "value": "bad", "effect": "NoSchedule"}
THEIR_TAINT = {"key": "team", "value": "vision", "effect": "NoExecute", "timeAdded": "2026-01-01T00:00:00Z"}


@pytest.fixture
def watchdog(kube, open_adapter):
    kube.add_nodes("n1", "n2")
    return open_adapter(kube.config, **EXTRAS)


@pytest.fixture
def before_write(monkeypatch):
    """Runs actions between the adapter's read and its write, one for each write."""
    actions, patch = [], AsyncClient.patch

    async def late_patch(*arguments):
        if actions:
            actions.pop(0)()
        return await patch(*arguments)

    monkeypatch.setattr(AsyncClient, "patch", late_patch)
    return actions


def contents(node):
    return node["metadata"].get("labels"), node["metadata"].get("annotations"), node["spec"], node["status"]


def managers(node):
    return {entry["manager"] for entry in node["metadata"]["managedFields"]}


def conditions(node):
    return {condition["type"]: condition for condition in node["status"]["conditions"]}


async def test_a_cordon_is_marked_and_explained_and_a_release_leaves_no_trace(kube, watchdog):
    before = kube.node("n1")
    assert await watchdog.inspect("n1") == "free"

    assert await watchdog.cordon("n1", "c1", "GPU 3 fell\noff the bus") == "ours"
    assert kube.unschedulable() == {"n1"}
    assert await watchdog.inspect("n1") == "ours"
    described = " ".join(kube.describe("n1").split())
    assert "gpu-watchdog/gpuwatchdog.reason: GPU 3 fell off the bus" in described
    for shown in ("example.com/gpu=bad:NoSchedule", "example.com/repair=gpu", "GPUUnhealthy True", "GPUWatchdogCordon"):
        assert shown in described

    assert await watchdog.release("n1") == "free"
    assert contents(kube.node("n1")) == contents(before)
    assert {event["reason"] for event in kube.events()} == {"GPUWatchdogCordon", "GPUWatchdogRelease"}


async def test_repeated_calls_write_nothing(kube, watchdog):
    for call in (lambda: watchdog.cordon("n1", "c1", "lost"), lambda: watchdog.release("n1")):
        first = await call(), kube.node("n1"), kube.events()
        assert (await call(), kube.node("n1"), kube.events()) == first


async def test_by_default_there_is_no_taint_and_the_condition_and_event_can_be_turned_off(kube, open_adapter):
    kube.add_nodes("n1")
    await open_adapter(kube.config, condition="false", events="false").cordon("n1", "c1", "lost")
    assert kube.node("n1")["spec"] == {"unschedulable": True}
    assert list(conditions(kube.node("n1"))) == ["Ready"]
    assert kube.events() == []


async def test_an_administrators_cordon_survives_fault_and_recovery(kube, watchdog):
    kube.cordon("n1")
    before = kube.node("n1")
    assert await watchdog.cordon("n1", "c1", "lost") == "foreign"
    assert await watchdog.release("n1") == "foreign"
    assert kube.node("n1") == before
    assert kube.events() == []


async def test_a_persons_uncordon_wins_over_that_cordon_but_not_over_the_next(kube, watchdog):
    await watchdog.cordon("n1", "c1", "lost")
    kube.uncordon("n1")
    assert await watchdog.inspect("n1") == "lifted"
    assert await watchdog.cordon("n1", "c1", "still lost") == "lifted"
    assert kube.unschedulable() == set()

    assert await watchdog.cordon("n1", "c2", "too hot") == "ours"
    assert kube.node("n1")["spec"] == {"unschedulable": True, "taints": [OUR_TAINT]}
    kube.uncordon("n1")
    assert await watchdog.release("n1") == "free"
    assert contents(kube.node("n1")) == contents(kube.node("n2"))


@pytest.mark.parametrize("writers_recorded", [True, False])
async def test_a_cordon_made_again_between_our_looks_is_the_administrators(kube, watchdog, writers_recorded):
    if not writers_recorded:
        assert "managedFields" not in kube.api("PATCH", N1, {"metadata": {"managedFields": [{}]}})["metadata"]
    await watchdog.cordon("n1", "c1", "lost")
    for name in ("n1", "n2"):
        kube.uncordon(name)
        kube.cordon(name)
    assert await watchdog.survey() == {"n1": "foreign", "n2": "foreign"}
    assert await watchdog.cordon("n1", "c1", "still lost") == "foreign"
    assert await watchdog.release("n1") == "foreign"
    assert contents(kube.node("n1")) == contents(kube.node("n2"))
    assert kube.unschedulable() == {"n1", "n2"}


async def test_a_cordon_that_another_controller_also_applies_stays(kube, watchdog, tmp_path):
    await watchdog.cordon("n1", "c1", "lost")
    wanted = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n1"}, "spec": {"unschedulable": True}}
    (tmp_path / "node.json").write_text(json.dumps(wanted))
    kube.kubectl("apply", "--server-side", "--validate=false", "--field-manager=upgrader", "-f", tmp_path / "node.json")
    assert await watchdog.release("n1") == "foreign"
    assert kube.unschedulable() == {"n1"}


async def test_our_cordon_stays_ours_when_the_server_merges_or_drops_its_record_of_writers(kube, watchdog):
    await watchdog.cordon("n1", "c1", "lost")
    await asyncio.sleep(1)  # The server merges the oldest entries, and their times are whole seconds.
    for index in range(12):
        kube.api("PATCH", f"{N1}?fieldManager=writer{index}", {"metadata": {"labels": {f"l{index}": "x"}}})
    assert "ancient-changes" in {entry["manager"] for entry in kube.node("n1")["metadata"]["managedFields"]}
    assert await watchdog.cordon("n1", "c2", "lost and hot") == "ours"
    assert await watchdog.inspect("n1") == "ours"
    kube.api("PATCH", N1, {"metadata": {"managedFields": [{}]}})
    assert await watchdog.release("n1") == "free"
    assert kube.unschedulable() == set()


async def test_an_administrator_who_cordons_between_our_read_and_write_keeps_the_node(kube, watchdog, before_write):
    before_write.append(lambda: kube.cordon("n1"))
    assert await watchdog.cordon("n1", "c1", "lost") == "foreign"
    assert "annotations" not in kube.node("n1")["metadata"]


async def test_an_administrator_who_takes_over_during_our_release_keeps_the_node(kube, watchdog, before_write):
    await watchdog.cordon("n1", "c1", "lost")
    before_write.extend([lambda: None, lambda: (kube.uncordon("n1"), kube.cordon("n1"))])
    assert await watchdog.release("n1") == "foreign"
    assert kube.unschedulable() == {"n1"}


async def test_a_taint_added_between_our_read_and_write_is_kept(kube, watchdog, before_write):
    before_write.append(lambda: kube.api("PATCH", N1, {"spec": {"taints": [THEIR_TAINT]}}))
    assert await watchdog.cordon("n1", "c1", "lost") == "ours"
    assert kube.node("n1")["spec"]["taints"] == [THEIR_TAINT, OUR_TAINT]


@pytest.fixture
def watch(kube, watchdog):
    """Lets the adapter see the nodes as the engine's watch does."""

    async def watch():
        source = KubernetesSettings(**kube.config).open_allocations(watchdog)
        await source.read()
        await source.close()

    return watch


@pytest.mark.parametrize(
    "theirs",
    [
        {},
        {"metadata": {"labels": {"example.com/repair": "fans", "rack": "r1"}}, "spec": {"taints": [THEIR_TAINT]}},
        {"metadata": {"annotations": {"team": "vision"}}, "spec": {"taints": [OUR_TAINT]}},
        {"metadata": {"managedFields": [{}]}},
    ],
)
async def test_a_node_that_the_watch_has_shown_gets_the_same_cordon_with_no_read(
    kube, watchdog, watch, monkeypatch, theirs
):
    for name in ("n1", "n2"):
        kube.api("PATCH", f"/api/v1/nodes/{name}", theirs)
    await watchdog.cordon("n2", "c1", "lost")
    await watch()
    monkeypatch.delattr(AsyncClient, "get")
    assert await watchdog.cordon("n1", "c1", "lost") == "ours"
    watched, read = kube.node("n1"), kube.node("n2")
    assert contents(watched)[:3] == contents(read)[:3]
    assert managers(watched) == managers(read)


async def test_what_has_changed_since_the_watch_showed_a_node_is_respected(kube, watchdog, watch):
    kube.add_nodes("n3")
    await watch()
    kube.cordon("n1")
    kube.api("PATCH", "/api/v1/nodes/n2", {"spec": {"taints": [THEIR_TAINT]}})
    kube.api("DELETE", "/api/v1/nodes/n3")
    assert await watchdog.cordon("n1", "c1", "lost") == "foreign"
    assert "annotations" not in kube.node("n1")["metadata"]
    assert await watchdog.cordon("n2", "c1", "lost") == "ours"
    assert kube.node("n2")["spec"]["taints"] == [THEIR_TAINT, OUR_TAINT]
    with pytest.raises(ActionError, match="has no node"):
        await watchdog.cordon("n3", "c1", "lost")


async def test_a_node_that_the_watch_has_shown_as_out_or_overridden_is_read_again(kube, watchdog, watch):
    await watchdog.cordon("n1", "c1", "lost")
    kube.uncordon("n1")
    kube.cordon("n2")
    await watch()
    kube.uncordon("n2")
    assert [await watchdog.cordon(name, "c1", "lost") for name in ("n1", "n2")] == ["lifted", "ours"]


async def test_a_relapse_just_after_a_release_needs_no_read(watchdog, monkeypatch):
    await watchdog.cordon("n1", "c1", "lost")
    await watchdog.release("n1")
    monkeypatch.delattr(AsyncClient, "get")
    assert await watchdog.cordon("n1", "c2", "lost") == "ours"


async def test_a_node_that_never_holds_still_is_left_for_the_next_attempt(kube, watchdog, before_write):
    before_write.extend(lambda n=n: kube.api("PATCH", N1, {"metadata": {"labels": {"n": str(n)}}}) for n in range(9))
    with pytest.raises(ActionError, match="changed 5 times") as raised:
        await watchdog.cordon("n1", "c1", "lost")
    assert not raised.value.permanent


async def test_other_peoples_taints_labels_and_conditions_stay_even_under_our_names(kube, watchdog):
    labels = {"example.com/repair": "fans", "rack": "r1"}
    kube.api("PATCH", N1, {"metadata": {"labels": labels}, "spec": {"taints": [THEIR_TAINT, OUR_TAINT]}})
    theirs = {"type": "GPUUnhealthy", "status": "False", "message": "another monitor"}
    before = kube.api("PATCH", f"{N1}/status", {"status": {"conditions": [theirs]}})

    assert await watchdog.cordon("n1", "c1", "lost") == "ours"
    during = kube.node("n1")
    assert during["metadata"]["labels"].items() >= labels.items()
    assert (during["spec"]["taints"], during["status"]) == (before["spec"]["taints"], before["status"])
    await watchdog.release("n1")
    assert contents(kube.node("n1")) == contents(before)


async def test_a_restarted_engine_with_other_settings_removes_what_was_added(kube, watchdog, open_adapter):
    await watchdog.cordon("n1", "c1", "lost")
    restarted = open_adapter(kube.config, condition=False)
    assert await restarted.survey() == {"n1": "ours"}
    assert conditions(kube.node("n1"))["GPUUnhealthy"]["status"] == "True"
    await restarted.release("n1")
    assert contents(kube.node("n1")) == contents(kube.node("n2"))


@pytest.mark.parametrize("fleet", ["gpuwatchdog2", "_odd-", "x" * 54, "x" * 64])
async def test_two_fleets_see_each_others_cordons_as_foreign(kube, watchdog, open_adapter, fleet):
    other = open_adapter(kube.config, fleet)
    assert await other.cordon("n1", "c1", "lost") == "ours"
    before = kube.node("n1")
    assert await watchdog.cordon("n1", "c1", "lost") == "foreign"
    assert await watchdog.release("n1") == "foreign"
    assert kube.node("n1") == before
    assert await other.release("n1") == "free"


async def test_a_second_fault_changes_the_conditions_message_but_not_its_transition_time(kube):
    kube.add_nodes("n1")
    for day, reason in enumerate(["lost", "lost and hot"], 1):
        now = datetime(2026, 3, day, tzinfo=UTC)
        watchdog = scheduler.Kubernetes(KubernetesSettings(**kube.config), "a", lambda now=now: now)
        await watchdog.cordon("n1", "c1", reason)
        await watchdog.close()
    condition = conditions(kube.node("n1"))["GPUUnhealthy"]
    assert condition["message"] == "gpu-watchdog/a: lost and hot"
    assert condition["lastTransitionTime"] == "2026-03-01T00:00:00Z"
    assert condition["lastHeartbeatTime"] == "2026-03-02T00:00:00Z"


async def test_a_refused_condition_and_event_do_not_hide_the_cordon(kube, watchdog, open_adapter, tmp_path):
    kube.kubectl("create", "serviceaccount", "narrow")
    kube.kubectl("create", "clusterrole", "narrow", "--verb=get,patch", "--resource=nodes")
    kube.kubectl("create", "clusterrolebinding", "narrow", "--clusterrole=narrow", "--serviceaccount=default:narrow")
    user = {"token": kube.kubectl("create", "token", "narrow").strip()}
    narrow = open_adapter(kube.config, kubeconfig=kube.write_kubeconfig(tmp_path / "kubeconfig", user))
    with capture_logs() as logs:
        assert await narrow.cordon("n1", "c1", "lost") == "ours"
        assert await narrow.release("n1") == "free"
        await narrow.cordon("n1", "c2", "lost")
    assert logs and all("403" in line["error"] and "rbac.yaml" in line["error"] for line in logs)

    await watchdog.cordon("n1", "c2", "lost")
    assert "GPUUnhealthy" in conditions(kube.node("n1"))


@pytest.mark.parametrize("mark", ['{"version": 2, "id": "c1"}', "keep out"])
async def test_a_mark_that_cannot_be_read_is_refused_and_left(kube, watchdog, mark):
    await watchdog.cordon("n1", "c1", "lost")
    before = kube.api(
        "PATCH", f"{N1}?fieldManager=gpu-watchdog/gpuwatchdog", {"metadata": {"annotations": {MARK: mark}}}
    )
    for call in (watchdog.cordon("n1", "c1", "hot"), watchdog.release("n1")):
        with pytest.raises(ActionError, match="newer gpu-watchdog"):
            await call
    assert kube.node("n1") == before
    assert await watchdog.survey() == {"n1": "ours"}


@pytest.mark.parametrize(
    "name", ["n3", "N1", "", ".", "..", "n1/status", "n2/../n1", "n1?dryRun=All", "n1#", "n%31", "n1\n", "n" * 9999]
)
async def test_an_unknown_or_impossible_name_fails_for_good_and_touches_nothing(kube, watchdog, name):
    for call in (watchdog.inspect(name), watchdog.cordon(name, "c1", "lost"), watchdog.drain(name, "all")):
        with pytest.raises(ActionError, match="has no node") as raised:
            await call
        assert raised.value.permanent
    assert await watchdog.release(name) == "free"
    assert kube.unschedulable() == set()


async def test_a_name_cannot_change_a_pod_selector(watchdog):
    with pytest.raises(ActionError, match="has no node"):
        await watchdog.jobs("n1,status.phase=Running", [Owner(pid=1, pod_uid="u")])


async def test_a_node_deleted_during_its_release_is_free(kube, watchdog, before_write):
    await watchdog.cordon("n1", "c1", "lost")
    before_write.append(lambda: kube.api("DELETE", N1))
    assert await watchdog.release("n1") == "free"


async def test_a_survey_pages_through_every_node_that_is_not_free(kube, watchdog, monkeypatch):
    monkeypatch.setattr(scheduler, "PAGE", 5)
    names = [f"gpu-{index}.example.com" for index in range(16)]
    kube.add_nodes(*names)
    assert set(await asyncio.gather(*(watchdog.cordon(name, "c1", "lost") for name in names))) == {"ours"}
    kube.uncordon(names[9])
    kube.cordon("n2")
    assert await watchdog.survey() == dict.fromkeys(names, "ours") | {names[9]: "lifted", "n2": "foreign"}


async def test_removing_our_mark_takes_the_cordon_over(kube, watchdog):
    await watchdog.cordon("n1", "c1", "lost")
    kube.kubectl("annotate", "node", "n1", f"{MARK}-")
    assert await watchdog.release("n1") == "foreign"
    assert kube.unschedulable() == {"n1"}
    assert "gpuwatchdog" not in json.dumps(contents(kube.node("n1")))


async def test_in_a_rush_conditions_come_later_and_never_outlive_a_release(kube, open_adapter):
    names = [f"rush-{number}" for number in range(24)]
    kube.add_nodes(*names)
    adapter = open_adapter(kube.config)
    assert set(await asyncio.gather(*(adapter.cordon(name, "c1", "lost") for name in names))) == {"ours"}
    await asyncio.gather(*(adapter.release(name) for name in names[::2]))
    await eventually(lambda: len(kube.events()) == 24 + 12)
    flagged = [
        name for name in names if any(c["type"] == "GPUUnhealthy" for c in kube.node(name)["status"]["conditions"])
    ]
    assert flagged == names[1::2]
