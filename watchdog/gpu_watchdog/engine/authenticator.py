"""Lets nodes join: decides which node, if any, a login proves to be. Standbys do this too, and so does a dry run."""

import asyncio
import hashlib
import hmac
import time
from collections import Counter

from gpu_watchdog.bus.callout import Callout, RefusedError
from gpu_watchdog.bus.connection import TIMEOUT
from gpu_watchdog.bus.node_login import AUDIENCE, KEY, USER, voucher
from gpu_watchdog.bus.permissions import HOST_NAME
from gpu_watchdog.bus.port import Bus, BusError, ConflictError
from gpu_watchdog.config.problems import ConfigError
from gpu_watchdog.config.schedulers import NodeNames
from gpu_watchdog.config.section import read_text
from gpu_watchdog.config.settings import Settings
from gpu_watchdog.logs import log
from gpu_watchdog.model.actions import ActionError
from gpu_watchdog.model.text import one_line
from gpu_watchdog.schedulers import kubernetes
from gpu_watchdog.store.members import Aliases, Member, is_taken, read_member, write_member

_SHORTEST_SECRET = 16
# A refused node tries again every few seconds, so each refusal is logged once in this time, and only so many.
_LOG_SECONDS, _MOST_LOGGED = 600.0, 100


class Authenticator:
    def __init__(self, settings: Settings, bus: Bus) -> None:
        """Raises ConfigError for a secret that cannot be read. It contacts no server."""
        join, scheduler = settings.engine.join, settings.engine.scheduler
        assert join
        if not settings.bus.url:
            raise ConfigError("engine.join needs bus.url, as no node can reach the embedded bus")
        self._settings, self._bus = join, bus
        self._aliases = (
            Aliases(bus, scheduler.node_names.of) if scheduler and scheduler.node_names != NodeNames() else None
        )
        self.callout = Callout(settings.bus, join, self._identify)
        self._secret()
        self.tokens = None
        if join.service_account and isinstance(scheduler, kubernetes.Settings):
            from gpu_watchdog.schedulers.kubernetes.tokens import Tokens

            self.tokens = Tokens(scheduler, join.service_account, AUDIENCE)
        self.logins = Counter({"accepted": 0, "refused": 0})
        self._logged: set[tuple[str, str]] = set()
        self._logged_since = time.monotonic()

    async def run(self) -> None:
        try:
            await self.callout.run()
        finally:
            await self.close()

    async def close(self) -> None:
        if self.tokens:
            await self.tokens.close()

    async def _identify(self, user: str, password: str) -> str:
        node, (kind, _, proof) = user.removeprefix(USER), password.partition(":")
        is_node = user.startswith(USER) and kind in ("token", "key")
        try:
            if not is_node:
                raise RefusedError("NATS has no such user, and it is not an agent with agent.join")
            if not HOST_NAME.fullmatch(node):
                raise RefusedError("its agent.node is not a host name")
            async with asyncio.timeout(TIMEOUT):
                await (self._check_token if kind == "token" else self._check_key)(node, proof)
        except (RefusedError, ActionError, BusError, ConfigError, TimeoutError) as error:
            reason = str(error) or "checking it took too long"
            # An unknown user may be a password, typed in the wrong place.
            self._note_refusal(one_line(node, 253) if is_node else "unknown", reason)
            raise RefusedError(reason) from None
        self.logins["accepted"] += 1
        return node

    async def _check_token(self, node: str, token: str) -> None:
        if not self.tokens:
            raise RefusedError("it has a token, and engine.join.service_account is not set")
        if (proven := await self.tokens.node_of(token)) != node:
            raise RefusedError(f"its token is of a pod on {proven}")

    async def _check_key(self, node: str, proof: str) -> None:
        key, _, vouched = proof.partition(":")
        if not KEY.fullmatch(key):
            raise RefusedError("its key is malformed")
        try:
            await self._record_key(node, key, vouched)
        except ConflictError:
            # Another login under this name came first.
            await self._record_key(node, key, vouched)

    async def _record_key(self, node: str, key: str, vouched: str) -> None:
        shown, (found, revision) = hashlib.sha256(key.encode()).hexdigest(), await read_member(self._bus, node)
        if (member := found or Member()).key_sha256 == shown:
            return
        if member.revoked_sha256 == shown:
            raise RefusedError("`rejoin` has ended its key; if it is to join again, delete join-*.key in its state_dir")
        if not (secret := self._secret()):
            raise RefusedError("its key is not known, and engine.join has no secret_file")
        if not vouched:
            raise RefusedError("its key is not known, and its agent.join.secret_file is missing")
        if not hmac.compare_digest(vouched.encode(), voucher(secret, node, key).encode()):
            raise RefusedError("its key is not known, and its join secret is wrong")
        for name in await self._aliases.add(node) if self._aliases else [node]:
            if await is_taken(self._bus, name):
                # The node's own key may have been recorded meanwhile.
                if (await read_member(self._bus, node))[1] != revision:
                    raise ConflictError("another login under this name came first")
                raise RefusedError(f"the name is taken; if the machine is new, run `gpu-watchdog rejoin {name}`")
        await write_member(self._bus, node, member.model_copy(update={"key_sha256": shown}), revision)
        log.info("a node joined", node=node)

    def _secret(self) -> str | None:
        """It is read for each use, so that a new one needs no restart."""
        if not (path := self._settings.secret_file):
            return None
        if len(secret := read_text(path).strip()) < _SHORTEST_SECRET:
            raise ConfigError(f"{path}: a join secret must have at least {_SHORTEST_SECRET} characters")
        return secret

    def _note_refusal(self, node: str, reason: str) -> None:
        self.logins["refused"] += 1
        if time.monotonic() > self._logged_since + _LOG_SECONDS:
            self._logged, self._logged_since = set(), time.monotonic()
        if (node, reason) not in self._logged and len(self._logged) < _MOST_LOGGED:
            self._logged.add((node, reason))
            log.warning("refused a login", node=node, reason=reason)
