"""From the driver's library and log to Slack, the pager and the report, with the real commands and shipped rules."""

import asyncio

import pytest

from gpu_watchdog.bus.port import publish
from support.events import event
from support.parts import eventually

RECOVERY = "GPU recovery action changed from 0x0 (None) to {:#x} (Some Action)"


@pytest.fixture
def site(fleet, slack, pagerduty):
    fleet.config["engine"] = {
        "receivers": {
            "ops": {"kind": "slack", "webhook_url": slack.webhook_url, "group_interval": "2s"},
            "pager": {"kind": "pagerduty", "routing_key": pagerduty.routing_key, "api_url": pagerduty.url},
        }
    }
    return fleet


async def all_delivered(fleet):
    async def idle():
        return not (await fleet.state()).notices

    # That an outbreak has spread waits for four times group_interval.
    await eventually(idle, timeout=180)


def xid_79(gpus):
    yield lambda: gpus[3].xid(79, detail="GPU has fallen off the bus."), "fatal-xid"
    yield lambda: gpus[3].xid(154, detail=RECOVERY.format(2)), "xid-asks-for-recovery"
    yield gpus[3].lose, "gpu-lost"
    yield lambda: [gpu.set(recovery=2) for gpu in gpus], "gpu-needs-recovery"
    yield lambda: gpus[0].set(links=[0] + [1] * 17), "nvlink-down"


def double_bit_error(gpus):
    yield lambda: gpus[3].xid(48), "fatal-xid"
    yield lambda: gpus[3].ecc(uncorrected=1), "uncorrected-ecc"
    yield lambda: (gpus[3].xid(63), gpus[3].set(rows_pending=1)), "memory-repair-pending"
    yield lambda: gpus[3].xid(154, detail=RECOVERY.format(4)), "xid-asks-for-recovery"
    yield lambda: gpus[3].set(recovery=4), "gpu-needs-recovery"


@pytest.mark.parametrize("story", [xid_79, double_bit_error])
async def test_a_fault_is_one_message_one_page_and_one_fault_in_the_report(site, fake_nvml, slack, pagerduty, story):
    bot = {"kind": "slack", "token": slack.token, "channel": "#gpu-ops", "api_url": slack.api_url}
    site.config["engine"]["receivers"]["bot"] = bot
    gpus = [fake_nvml.add("h100") for _ in range(4)]
    await site.start_engine()
    site.start_agent(fake_nvml)
    await site.wait_for("agent.started")
    for happen, rule in story(gpus):
        happen()

        async def has_opened(rule=rule):
            return any(each["rule"] == rule for each in await site.events("incident.opened"))

        await eventually(has_opened, timeout=60)
        await all_delivered(site)
    in_channel = [message for message in slack.messages if message.channel]
    assert (len(slack.messages), len(in_channel), len(pagerduty.pages)) == (2, 1, 1)
    assert ("Xid" in pagerduty.pages[0].summary, pagerduty.pages[0].open) == (True, True)
    assert "according to the driver" in in_channel[0].text
    assert site.cli.json("report", config=site.config)["faults"] == 1
    assert len({row["fault"] for row in site.cli.json("status", config=site.config)}) == 1

    assert site.run("release", "n1").returncode == 0
    await eventually(lambda: not pagerduty.pages[0].open and len(slack.messages) == 4)
    await all_delivered(site)
    assert [("Resolved" in each.text, each.thread_ts) for each in slack.messages[2:] if each.channel] == [
        (True, in_channel[0].ts)
    ]
    assert (len(slack.messages), len(pagerduty.pages)) == (4, 1)


async def test_a_rack_of_hot_nodes_is_at_most_three_messages_and_one_screen(site, kube, slack, pagerduty, tmp_path):
    (tmp_path / "sooner.yaml").write_text("rules: [{name: gpu-too-hot, for: 8s}, {name: gpu-slowed, for: 8s}]")
    kube.add_nodes(*(rack := [f"gpu-{number:02}" for number in range(1, 21)]))
    site.config["engine"]["receivers"]["ops"]["group_interval"] = "10s"
    await site.start_engine(extra_rules=str(tmp_path / "sooner.yaml"), scheduler=kube.config, max_cordoned=5)
    hot = [("temperature.crossed", {"level": "warning"}), ("temperature.crossed", {})]
    hot.append(("slowdown.started", {"cause": "hardware_thermal"}))
    for node in rack:
        events = [event(kind, node, gpu, labels={"rack": "r1"}, **fields) for kind, fields in hot for gpu in range(8)]
        await asyncio.gather(*(publish(site.bus, each) for each in events))
    await site.wait_for("incident.opened", 481, timeout=60)
    await all_delivered(site)
    assert len(slack.messages) <= 3
    # On a slow machine some nodes turn critical after the outbreak is posted, and the last message is an update.
    title, _, body = slack.messages[-1].text.partition("\n")
    assert title in [f"🔴 {lead}: gpu-too-hot on 20 of 20 nodes with rack=r1" for lead in ("Critical", "Update")]
    assert "Critical: " in body
    assert len(site.run("status").stdout.splitlines()) <= 24


@pytest.mark.parametrize("kind", ["slack", "webhook"])
async def test_after_an_outage_the_live_fault_comes_first(fleet, slack, kind):
    if kind == "webhook":
        slack.accept = lambda request: (slack.messages.append(request.body), (200, "", {}))[1]
        fleet.config["engine"]["receivers"]["ops"] = {"kind": "webhook", "url": slack.url}
    slack.fail(503, times=1000, headers={"Retry-After": 1})
    await fleet.start_engine()
    for number in range(60):
        await fleet.send("device.lost", f"gone-{number}")
        await fleet.send("device.recovered", f"gone-{number}")
    await fleet.wait_for("incident.resolved", 60)

    async def have_ended():
        return not any(fault.remaining for fault in (await fleet.state()).faults.values())

    await eventually(have_ended)
    await fleet.send("device.lost", "live")
    await fleet.wait_for("incident.opened", 61)
    tried = len(slack.requests)
    await eventually(lambda: len(slack.requests) > tried + 1)
    slack.recover()
    await all_delivered(fleet)
    texts = [each.text if kind == "slack" else f"{each['title']}\n{each['text']}" for each in slack.messages]
    assert "Critical: lost on live" in texts[0].partition("\n")[0]
    assert "lost (60): gone-[0-59]" in texts[-1]
    assert len(texts) <= 2


async def test_a_pod_is_named_as_people_know_it(fleet, kube, slack):
    kube.add_nodes("n1")
    uid = kube.add_pod("train-0", "n1")
    await fleet.start_engine(scheduler=kube.config)
    await eventually(lambda: fleet.bus.get("allocations", "n1"))
    await fleet.send("device.lost", owners=[{"pid": 7, "user": "root", "pod_uid": uid}])
    [message] = await eventually(lambda: slack.messages)
    assert "Affected: pod default/train-0\n" in message.text
