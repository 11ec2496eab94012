"""`rejoin`: frees a node's name for a machine that has the join secret and not the old key."""

from gpu_watchdog.bus.port import Bus, DeniedError
from gpu_watchdog.cli.operate import refusal
from gpu_watchdog.cli.options import Config, Nodes, node_names, on_bus
from gpu_watchdog.config.problems import unknown_node
from gpu_watchdog.model.text import one_line
from gpu_watchdog.store.members import Member, known_names, read_member, write_member


def rejoin(nodes: Nodes, config: Config = None) -> None:
    """Let a reinstalled or replaced machine join under a node's name. The old key cannot log in again."""
    names = node_names(nodes)

    async def free(bus: Bus) -> None:
        known = await known_names(bus)
        if missing := [name for name in names if name not in known]:
            raise refusal([unknown_node(name, known) for name in missing[:10]] + missing[10:])
        for name in names:
            old, revision = await read_member(bus, name)
            freed = Member(revoked_sha256=(old.key_sha256 or old.revoked_sha256) if old else None)
            await write_member(bus, name, freed, revision)
            print(one_line(f"{name}: the next machine that has the join secret gets this name"))

    try:
        on_bus(config, free)
    except DeniedError as error:
        raise DeniedError(f"{error}; this needs the operator, on a server from `nats-config --join`") from None
