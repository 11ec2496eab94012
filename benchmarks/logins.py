"""A fleet logs in over TLS, as after a restart of the server: with passwords, with keys, and with tokens."""

import asyncio
import logging
import resource

from bench import Row, Stopwatch, bench, cpu_seconds

from gpu_watchdog.bus.port import open_bus
from gpu_watchdog.concurrent_calls import call_for_each
from gpu_watchdog.config.settings import Settings
from support.parts import eventually
from support.secure import SecureFleet

NODES = [f"gpu-{number}" for number in range(1000)]
AT_ONCE = 32
ACCOUNT = "gpu-watchdog/gpu-watchdog-agent"


def token_of(cluster, node):
    namespace, account = ACCOUNT.split("/")
    cluster.add_pod(node, node, namespace=namespace, spec={"serviceAccountName": account})
    spec = {"audiences": ["gpu-watchdog"], "boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": node}}
    path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
    return cluster.api("POST", path, {"spec": spec})["status"]["token"]


async def log_in(configs):
    """Returns the logins a second."""
    buses = {node: open_bus(Settings.model_validate(configs[node]), node, may_join=True) for node in NODES}
    watch = Stopwatch()
    await call_for_each(NODES, lambda node: buses[node].get("requests", node), AT_ONCE)
    seconds = watch.seconds
    await asyncio.gather(*(bus.close() for bus in buses.values()))
    return len(NODES) / seconds


async def measure():
    # asyncio warns each time that nats-py closes a TLS connection.
    logging.getLogger("asyncio").setLevel(logging.ERROR)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    async with bench() as b:
        b.server.stop()
        fleet, cluster = SecureFleet(b.server, b.cli, None, b.folder, join=True), b.kubernetes()
        fleet.admit(*NODES)
        await fleet.start()
        cluster.add_nodes(*NODES)
        reviewer = ["--clusterrole=system:auth-delegator", "--serviceaccount=gpu-watchdog:gpu-watchdog"]
        cluster.kubectl("create", "clusterrolebinding", "reviewer", *reviewer)
        secret = {"secret_file": fleet.files / "join-secret"}
        join = secret | {"password_file": fleet.files / "passwords/authenticator", "service_account": ACCOUNT}
        engine = await fleet.start_engine(join=join, scheduler=cluster.config)
        await eventually(lambda: "answering nodes" in engine.log)

        passwords = {node: fleet.config(f"node-{node}") for node in NODES}
        keys = {node: passwords[node] | {"state_dir": b.folder, "agent": {"join": secret}} for node in NODES}
        tokens = {node: passwords[node] | {"agent": {"join": {"token_file": b.folder / node}}} for node in NODES}
        for node in NODES:
            (b.folder / node).write_text(token_of(cluster, node))
        # This one makes the keys.
        await log_in(keys)

        baseline = await log_in(passwords)
        for proof, configs in (("keys", keys), ("tokens", tokens)):
            before = cpu_seconds(engine.process.pid)
            rate = await log_in(configs)
            cost = (cpu_seconds(engine.process.pid) - before) / len(NODES) * 1000
            ours = f"{rate:.0f}/s ({cost:.1f} ms of the engine's CPU each)"
            yield Row(f"1,000 nodes log in with {proof}", ours, f"{baseline:.0f}/s", f"{rate / baseline:.2f}")
