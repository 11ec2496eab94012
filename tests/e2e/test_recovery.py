"""Cases that the fault campaign covers by chance, each on its own."""

import signal
from pathlib import Path

import nats

from campaign.processes import Clock
from campaign.record import JUMP
from support.parts import eventually


async def test_a_probation_ends_on_time_though_the_engines_clock_was_wrong_when_it_began(fleet, tmp_path):
    fleet.use_rules("- {name: lost, event: device.lost, actions: [cordon], until: {for: 3s}}\n")
    clock = Clock(tmp_path)
    clock.set(JUMP)
    engine = fleet.cli.start("engine", config=fleet.config, env=clock.env)
    await eventually(lambda: '"leading"' in engine.log)
    await fleet.send("device.lost", "n1")
    await fleet.wait_for("node.cordoned")
    await fleet.send("device.recovered", "n1")

    async def on_probation():
        return all(cause.stage != "active" for cause in (await fleet.state()).nodes["n1"].matches)

    await eventually(on_probation)
    clock.set(0)
    await fleet.wait_for("node.released")
    assert engine.stop() == 0


async def wipe(fleet, stream):
    async with await nats.connect(fleet.config["bus"]["url"]) as client:
        await client.jetstream().delete_stream(stream)


async def test_a_fault_and_a_recovery_that_were_wiped_unread_are_made_up_for(fleet, fake_nvml):
    first, second = fake_nvml.add(), fake_nvml.add()
    engine = await fleet.start_engine(silent_after="2s")
    fleet.cli.start("agent", config=fleet.config | {"agent": fake_nvml.agent_config}, env=fake_nvml.env)
    await fleet.wait_for("agent.started")
    first.lose()
    await fleet.wait_for("node.cordoned")
    engine.stop()
    first.recover()
    second.lose()
    await fleet.wait_for("device.recovered")
    await fleet.wait_for("device.lost", 2)
    await wipe(fleet, "gpuwatchdog")
    await fleet.start_engine()

    async def only_the_second_is_lost():
        causes = (await fleet.state()).nodes["gpu-01"].matches
        return [cause.event.slot for cause in causes if cause.policy.cordon] == [second.pci]

    await eventually(only_the_second_is_lost)
    assert len(await fleet.events("agent.restated")) == 1


async def limit_stream(fleet, messages):
    async with await nats.connect(fleet.config["bus"]["url"]) as client:
        info = await client.jetstream().stream_info("gpuwatchdog")
        await client.jetstream().update_stream(info.config, discard="new", max_msgs=messages)


async def test_a_node_whose_fault_a_full_stream_hides_is_reported_until_there_is_room(fleet, fake_nvml, slack):
    gpu, _, config = fake_nvml.add(), fake_nvml.add(), fleet.config | {"agent": fake_nvml.agent_config}
    await fleet.start_engine(silent_after="2s", receivers={"ops": {"kind": "slack", "webhook_url": slack.webhook_url}})
    fleet.cli.start("agent", config=config, env=fake_nvml.env)
    await fleet.wait_for("agent.started")
    await limit_stream(fleet, 1)
    gpu.lose()
    await eventually(lambda: "unable to send its events" in str(slack.messages))
    assert "maximum messages exceeded" in str(slack.messages) and "stream has room" in str(slack.messages)
    assert "cannot send events" in fleet.cli.run("explain", "gpu-01", config=config).stdout
    assert "the bus refuses" in fleet.cli.run("gpus", "--by", "node", config=config).stdout
    assert "cannot send events" in fleet.cli.run("doctor", "--role", "agent", config=config, env=fake_nvml.env).stdout
    await limit_stream(fleet, -1)
    await fleet.wait_for("node.cordoned")
    await fleet.wait_for("node.reporting")
    assert len(await fleet.events("node.silent")) == 1


async def test_explain_follows_the_cause_of_a_silence(fleet, fake_nvml, slack):
    gpu, _, config = fake_nvml.add(), fake_nvml.add(), fleet.config | {"agent": fake_nvml.agent_config}
    await fleet.start_engine(silent_after="2s", receivers={"ops": {"kind": "slack", "webhook_url": slack.webhook_url}})
    agent = fleet.cli.start("agent", config=config, env=fake_nvml.env)
    await fleet.wait_for("agent.started")
    agent.stop(signal.SIGKILL)
    await fleet.wait_for("node.silent")
    await limit_stream(fleet, 1)
    gpu.lose()

    def explained():
        return fleet.cli.run("explain", "gpu-01", config=config).stdout

    agent = fleet.cli.start("agent", config=config, env=fake_nvml.env)
    await eventually(lambda: "gpu-01 has been unable to send its events" in explained())
    agent.stop(signal.SIGKILL)
    await eventually(lambda: "gpu-01 is silent: its agent has sent no heartbeat" in explained())
    assert "cannot send events" not in explained()


async def test_a_gpu_that_was_lost_when_the_agents_state_was_damaged_can_still_recover(fleet, fake_nvml):
    gpu, config = fake_nvml.add(), fleet.config | {"agent": fake_nvml.agent_config}
    await fleet.start_engine(silent_after="2s")
    agent = fleet.cli.start("agent", config=config, env=fake_nvml.env)
    await fleet.wait_for("agent.started")
    gpu.lose()
    await fleet.wait_for("node.cordoned")
    agent.stop()
    Path(config["state_dir"], "agent.db").write_bytes(b"damaged" * 1000)
    fleet.cli.start("agent", config=config, env=fake_nvml.env)
    await fleet.wait_for("agent.started", 2)
    gpu.recover()
    await fleet.wait_for("node.released")


async def test_cordons_that_outlive_the_engines_state_still_draw_on_the_budget(fleet, kube):
    kube.add_nodes("n1", "n2", "n3", "n4")
    engine = await fleet.start_engine(scheduler=kube.config, max_cordoned=2, reconcile_interval="200ms")
    for node in ("n1", "n2"):
        await fleet.send("device.lost", node)
    await fleet.wait_for("node.cordoned", 2)
    engine.stop()
    for stream in ("gpuwatchdog", "KV_gpuwatchdog_engine"):
        await wipe(fleet, stream)
    await fleet.bus.prepare()
    # n1 is never heard of again, and n2 is still faulty.
    for node in ("n3", "n4", "n2"):
        await fleet.send("device.lost", node)
    await fleet.start_engine()
    assert [data["node"] for data in await fleet.wait_for("node.cordoned")] == ["n2"]
    assert kube.unschedulable() == {"n1", "n2"}

    kube.uncordon("n1")
    await fleet.wait_for("node.cordoned", 2)
    assert kube.unschedulable() == {"n2", "n3"}
