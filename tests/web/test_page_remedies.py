"""The ladder on the page, with a real engine and agents on simulated GPUs."""

import asyncio

from gpu_watchdog.probes.port import SimulatedProbe
from support.parts import eventually

RULES = """rules:
- {name: reset-me, event: recovery.required, severity: critical, actions: [cordon, notify], remedy: reset_gpu}
"""


async def test_a_node_that_needs_a_person_stands_out_from_one_being_mended(site, browser, cli, slack, monkeypatch):
    monkeypatch.setattr(SimulatedProbe, "reset", lambda probe, uuids: None)  # A card that no reset cures.
    site.engine["rules"].write_text(RULES)
    site.engine |= {"remediation": {"steps": ["reset_gpu"], "at_once": 2}, "silent_after": "1s"}
    site.engine["receivers"] = {"ops": {"kind": "slack", "webhook_url": slack.webhook_url}}
    await site.start()
    gpus = {name: site.add(name, remedies={"reset_gpu": {}}, heartbeat="200ms") for name in ("busy", "stuck")}
    await site.json("fleet", lambda fleet: [node["health"] for node in fleet["nodes"]] == ["healthy"] * 2)
    browser.open(site.url)
    await browser.shows(".tile", "stuck")
    assert browser.texts("[data-kind=person]") == []

    gpus["stuck"][3].recovery_action = "reset_gpu"
    assert (await asyncio.to_thread(cli.run, "remediate", "busy", "--gpu", "0", config=site.config)).returncode == 0
    await browser.lists(".tile .note", ["being mended", "needs a person"])
    assert browser.texts(".tile[data-health=warning] .name") == ["busy"]
    await browser.lists("#faults :is(.person, .mending)", ["needs a person", "being mended"])
    await eventually(lambda: "UUID GPU-stuck-3" in str(slack.requests))
    browser.click("[data-kind=person]")
    await browser.lists(".tile .name", ["stuck"])

    for node, now, step in (("stuck", "no step is left", "reset GPU 3 failed"), ("busy", "train (pid 4000)", "drain")):
        browser.open(f"{site.url}?node={node}")
        await browser.shows("#remedy .now", now)
        await browser.shows("#remedy li", step)
        assert len(browser.texts("#remedy .deadline")) == (node == "busy")
        await browser.lists("#returns li", (await site.ask("explain", node))["returns"])

    browser.open(f"{site.url}?view=report")
    [text] = await browser.shows("[data-key=Remedies]", "Left to a person after these: 1 fault.")
    assert "reset_gpu 1 0" in " ".join(text.split())
    assert browser.complaints() == []
