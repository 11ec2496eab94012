"""What each user of the generated configuration can and cannot do, on a real server."""

import asyncio
import json
import re
import ssl
from contextlib import aclosing, suppress
from typing import get_args

import httpx2
import nats
import pytest

from gpu_watchdog.bus.port import Bucket, BusError, publish
from gpu_watchdog.fleet.node_health import read_node_health
from gpu_watchdog.store.state_mirror import StateMirror
from gpu_watchdog.store.state_store import read_state
from support.events import event
from support.parts import eventually


@pytest.fixture
async def client(secure):
    """Logs a plain NATS client in."""
    opened = []

    async def client(user):
        async def ignore(error):
            pass

        options = {"user": user, "password": (secure.files / "passwords" / user).read_text().strip()}
        tls = ssl.create_default_context(cafile=secure.files / "ca.crt")
        opened.append(await nats.connect(secure.config(user)["bus"]["url"], tls=tls, error_cb=ignore, **options))
        return opened[-1]

    yield client
    for each in opened:
        with suppress(OSError):
            await each.close()


async def contents(bus):
    subjects = []
    async with aclosing(bus.read()) as batches:
        async for batch in batches:
            subjects += [entry.subject for entry in batch.entries]
            if batch.at_end:
                break
    return subjects, {bucket: await bus.records(bucket) for bucket in get_args(Bucket)}


async def test_every_role_does_its_work_through_the_real_commands(secure, cli, fake_nvml, client, slack):
    gpu, heard = fake_nvml.add("h100"), await (await client("subscriber")).subscribe("gpuwatchdog.*.*.node.cordoned")
    agent = {"agent": fake_nvml.agent_config | {"node": "n2.example"}}
    daemons = [cli.start("agent", config=secure.config("node-n2.example") | agent, env=fake_nvml.env)]
    daemons.append(await secure.start_engine(receivers={"ops": {"kind": "slack", "webhook_url": slack.webhook_url}}))
    reader, operator = secure.config("reader"), secure.config("operator")
    await eventually(lambda: [row["uuid"] for row in cli.json("gpus", config=reader)] == [gpu.uuid])

    def operate(*args, warning=""):
        done = cli.run(*args, config=operator)
        assert (done.returncode, done.stderr) == (0, warning)
        return done.stdout.strip()

    assert operate("drill", "n2.example").endswith("The drill passed.")
    gpu.lose()
    assert (await heard.next_msg(30)).subject == "gpuwatchdog.decisions.n2=2Eexample.node.cordoned"
    assert [row["rule"] for row in cli.json("status", config=reader)] == ["gpu-lost"]
    await (states := StateMirror()).catch_up(as_reader := secure.bus("reader"))
    assert (await read_node_health(as_reader, states, "n2.example")).should_checkpoint
    web = cli.start("web", "--listen", "127.0.0.1:0", config=reader)
    url = (await eventually(lambda: re.search(r"http://127.0.0.1:\d+", web.log)))[0]
    await eventually(lambda: "gpu-lost" in httpx2.get(f"{url}/api/fleet", trust_env=False).text)
    operate("release", "n2.example", warning="warning: n2.example: gpu-lost has not ended, and is overruled\n")
    operate("silence", "remove", operate("silence", "add", "--node", "n2.example", "--for", "1h", "--reason", "work"))
    types = {each["type"] for each in cli.json("events", config=reader)}
    assert {"device.lost", "node.released", "silence.added", "silence.removed"} <= types
    assert [daemon.stop() for daemon in (*daemons, web)] == [0, 0, 0]
    assert "Violation" not in secure.log


async def test_a_node_reads_its_own_requests_and_the_engine_writes_its_buckets(secure):
    engine, node = secure.bus("engine"), secure.bus("node-n1")
    await engine.prepare()
    assert await node.get("requests", "n1") is None
    for bucket in set(get_args(Bucket)) - {"reports", "heartbeats"}:
        await engine.put(bucket, "n1", b"x")
        assert (await secure.bus("reader").get(bucket, "n1")).value == b"x"
    assert (await node.get("requests", "n1")).value == b"x"


async def test_the_server_refuses_whatever_is_not_a_roles_work(secure):
    await secure.bus("engine").prepare()
    before, other = await contents(secure.bus("reader")), "n2=2Eexample"
    subjects = {
        "node-n1": [f"events.{other}.device.lost", "decisions.n1.node.released", "commands.n1.release.requested"],
        "reader": ["events.n1.device.lost", "decisions.n1.node.released", "commands.n1.release.requested"],
        "subscriber": ["events.n1.device.lost"],
        "operator": ["events.n1.xid.logged", "decisions.n1.node.released"],
        "engine": ["events.n1.device.lost", "commands.n1.release.requested"],
    }
    attempts = [secure.bus(user).append(subject, b"x", "1") for user in subjects for subject in subjects[user]]
    attempts += [secure.bus(user).destroy() for user in subjects]
    for user in ("node-n1", "reader", "operator"):
        attempts += [secure.bus(user).put(bucket, other, b"x") for bucket in get_args(Bucket)]
    for bucket in get_args(Bucket):
        attempts += [secure.bus("node-n1").get(bucket, other), secure.bus("node-n1").records(bucket)]
    attempts += [anext(secure.bus("node-n1").read()), secure.bus("node-n1").put("requests", "n1", b"x")]
    for outcome in await asyncio.gather(*attempts, return_exceptions=True):
        assert isinstance(outcome, BusError)
        assert "permissions violation" in str(outcome)
    assert await contents(secure.bus("reader")) == before


async def test_only_the_engine_deletes_events(secure):
    await secure.bus("engine").prepare()
    await publish(secure.bus("node-n1"), event("device.lost", "n1"))
    attempts = [secure.bus(user).delete([1]) for user in ("node-n1", "reader", "operator")]
    for outcome in await asyncio.gather(*attempts, return_exceptions=True):
        assert "permissions violation" in str(outcome)
    assert (await contents(secure.bus("reader")))[0] == ["events.n1.device.lost"]
    await secure.bus("engine").delete([1])
    assert (await contents(secure.bus("reader")))[0] == []


async def test_nobody_gets_in_without_tls_and_their_own_password(secure, connect):
    bus = secure.config("engine")["bus"]
    anonymous = {"url": bus["url"], "tls": bus["tls"]}
    for login in (anonymous, bus | {"password_file": secure.files / "passwords/node-n1"}):
        with pytest.raises(BusError, match=r"Authorization Violation|wrong credentials"):
            await connect({"bus": login}).info()
    reading, writing = await asyncio.open_connection("127.0.0.1", secure.server.port)
    assert json.loads((await reading.readline()).removeprefix(b"INFO"))["tls_required"]
    writing.close()


async def test_a_node_cannot_listen_to_the_others(secure, client):
    node = await client("node-n1")
    for subject in ("gpuwatchdog.>", "$KV.>", "_INBOX.>", "_INBOX_gpuwatchdog.n2=2Eexample.>"):
        await node.subscribe(subject)
        await eventually(lambda: f'Subject "{subject}"' in secure.log)  # noqa: B023
    assert secure.log.count("Subscription Violation") == 4


async def test_reply_subjects_delivery_subjects_and_rollups_write_nothing(secure, client):
    """The server checks none of these against a user's permissions."""
    engine = secure.bus("engine")
    await engine.prepare()
    await engine.put("engine", "head", b"state")
    await secure.bus("node-n2.example").put("reports", "n2=2Eexample", b"report")
    await secure.bus("node-n2.example").append("events.n2=2Eexample.device.lost", b"x", "1")
    subjects, records = await contents(engine)
    node, reader = await client("node-n1"), await client("reader")
    targets = ["$KV.gpuwatchdog_engine.head", "gpuwatchdog.events.n2=2Eexample.device.recovered"]
    for target in targets:
        await node.publish("gpuwatchdog.events.n1.device.lost", b"x", reply=target)
        await reader.publish("$JS.API.STREAM.INFO.gpuwatchdog", reply=target)
        await reader.subscribe(target)
        for stream in ("gpuwatchdog", "KV_gpuwatchdog_reports"):
            for config in ({"deliver_subject": target}, {}):
                body = json.dumps({"stream_name": stream, "config": config | {"ack_policy": "none"}}).encode()
                made = json.loads((await reader.request(f"$JS.API.CONSUMER.CREATE.{stream}", body, 10)).data)
            await reader.publish(f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{made['name']}", b"1", reply=target)
    for subject in ("gpuwatchdog.events.n1.device.lost", "$KV.gpuwatchdog_reports.n1"):
        await node.publish(subject, b"x", headers={"Nats-Rollup": "all"})
    await asyncio.gather(node.flush(), reader.flush())
    await secure.bus("node-n1").append("events.n1.device.recovered", b"x", "2")
    own = ["events.n1.device.lost"] * len(targets) + ["events.n1.device.recovered"]
    assert await contents(engine) == (subjects + own, records)


async def test_the_engine_refuses_a_body_that_claims_more_than_its_subject(secure):
    engine, node = await secure.start_engine(max_cordoned="100%"), secure.bus("node-n1")
    foreign, command = event("device.lost", "n2.example"), event("release.requested", "n1", by="n1")
    await node.append("events.n1.device.lost", foreign.model_dump_json().encode(), foreign.id)
    await node.append("events.n1.release.requested", command.model_dump_json().encode(), command.id)
    await publish(node, event("device.lost", "n1"))
    await eventually(lambda: "node.cordoned" in engine.log)
    assert engine.log.count("its body belongs on the subject") == 2
    assert "n2.example" not in (await read_state(secure.bus("reader")))[0].nodes


async def test_a_node_that_is_added_later_gets_in_after_a_restart(secure):
    await secure.bus("engine").prepare()
    await publish(secure.bus("node-n1"), event("device.lost", "n1"))
    secure.admit("n3")
    secure.server.stop()
    await secure.start()
    for node in ("n1", "n3"):
        await publish(secure.bus(f"node-{node}"), event("device.recovered", node))
    assert len((await contents(secure.bus("reader")))[0]) == 3
