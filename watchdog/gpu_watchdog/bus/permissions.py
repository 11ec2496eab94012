"""Who may do what on a NATS server, as that server's configuration.

Permissions alone are not enough. The server sends its answer to whatever reply subject a request names, unchecked, so
any user in the streams' account could have an acknowledgement written over the engine's state. Hence each node, the
operators and the readers have an account of their own, which imports only the requests that they may make. Answers go
back to that account.

A server cannot make an account for a node that joins, so those nodes share one. There a node could name another's
subject as its reply subject, and have the answer imported as if that node had sent it. So these nodes put `$JS.ACK.`
before their subjects, and their account imports only those: the server refuses any reply subject that starts so. A
mapping must not add it for them, since the server would map a reply subject too.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from gpu_watchdog.bus.port import Bucket
from gpu_watchdog.model.subjects import escape

NODE = "node-"
"""A node's user is this and the node's name."""
ROLES = ("engine", "operator", "reader", "subscriber")
HOST_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,249}")

AUTHENTICATOR = "authenticator"
"""The user, and its account, with which engines answer the logins of nodes that join."""
CALLOUT = "$SYS.REQ.USER.AUTH"
JOINED = "joined"
"""The account of those nodes."""
JOINED_ROOT = "$JS.ACK."

SERVER = """\
# Written once by `gpu-watchdog nats-config`; edit it as you need.
listen: "0.0.0.0:4222"
tls {
  cert_file: "/etc/nats/server.crt"
  key_file: "/etc/nats/server.key"
  timeout: 10
}
jetstream {
  store_dir: "/var/lib/nats"
}
include "accounts.conf"
"""

_HOME = "fleet"
_WRITTEN_BY_NODES: tuple[Bucket, ...] = ("reports", "heartbeats")
# Without this alias the server would reply first, that the guest's account has no JetStream.
_API = "fleet:api."
_NODE_SUBSCRIPTIONS = 64
_NODE_LIMITS = f"max_connections: 100, max_subscriptions: {_NODE_SUBSCRIPTIONS}"
_PULL = "$JS.API.CONSUMER.MSG.NEXT.*.*"


def accounts(prefix: str, passwords: Mapping[str, str], issuer: str | None = None) -> str:
    """`passwords` has every role and node, by user name. They must need no escapes in quotes.

    With the public key of an `issuer` nodes can join, and `passwords` has the authenticator's too.
    """

    def user(name: str, publish: list[str], subscribe: str) -> str:
        # An empty list would allow everything.
        allowed = json.dumps(publish) if publish else '{deny: [">"]}'
        rights = f'publish: {allowed}, subscribe: ["{subscribe}"]'
        return f'{{user: "{name}", password: "{passwords[name]}", permissions: {{{rights}}}}}'

    def guest(name: str, publish: list[str], inbox: str, *, with_api: bool) -> Iterator[str]:
        local = [each.replace("$JS.API.", _API) for each in publish] if with_api else publish
        yield f'  "{escape(name)}": {{'
        yield f'    mappings: {{"$JS.API.>": "{_API}>"}}' if with_api else f"    limits: {{{_NODE_LIMITS}}}"
        yield f"    users: [{user(name, local, inbox)}]"
        yield "    imports: ["
        for subject, alias in zip(publish, local, strict=True):
            to = "" if alias == subject else f', to: "{alias}"'
            yield f'      {{service: {{account: {_HOME}, subject: "{subject}"}}{to}}}'
        yield "    ]\n  }"

    reading = _reading(prefix)
    rejoining = [f"$KV.{prefix}_members.*"] if issuer else []
    exported = [f"{prefix}.>", "$KV.>", *reading]
    lines = [
        "# Written by `gpu-watchdog nats-config`, which replaces it each time. It holds every password.",
        f"accounts {{\n  {_HOME}: {{\n    jetstream: enabled\n    users: [",
        f"      {user('engine', [*_deciding(prefix), *reading], '_INBOX.>')}",
        f"      {user('subscriber', [], f'{prefix}.>')}",
        "    ]\n    exports: [",
        *(f'      {{service: "{each}"{", response_type: stream" if each == _PULL else ""}}}' for each in exported),
        "    ]\n  }",
        *guest("operator", [*_operating(prefix), *rejoining, *reading], "_INBOX.>", with_api=True),
        *guest("reader", reading, "_INBOX.>", with_api=True),
    ]
    for name in sorted(name for name in passwords if name.startswith(NODE)):
        node = name.removeprefix(NODE)
        lines += guest(name, _reporting(prefix, escape(node)), f"{inbox_of(prefix, node)}.>", with_api=False)
    if not issuer:
        return "\n".join([*lines, "}", ""])
    authenticator = user(AUTHENTICATOR, ["$SYS._INBOX.>"], CALLOUT)
    lines += [f"  {AUTHENTICATOR}: {{users: [{authenticator}]}}", *_joined_account(prefix), "}"]
    callout = f'issuer: "{issuer}", account: {AUTHENTICATOR}, auth_users: {json.dumps(sorted(passwords))}'
    return "\n".join([*lines, f"authorization {{\n  auth_callout {{{callout}}}\n}}", ""])


def joined_rights(prefix: str, node: str) -> dict[str, Any]:
    """As in a user's JWT."""
    publish = [JOINED_ROOT + subject for subject in _reporting(prefix, escape(node))]
    limits = {"subs": _NODE_SUBSCRIPTIONS, "data": -1, "payload": -1}
    return {"pub": {"allow": publish}, "sub": {"allow": [f"{inbox_of(prefix, node)}.>"]}, **limits}


def _joined_account(prefix: str) -> Iterator[str]:
    yield f"  {JOINED}: {{\n    imports: ["
    for subject in _reporting(prefix, "*"):
        yield f'      {{service: {{account: {_HOME}, subject: "{subject}"}}, to: "{JOINED_ROOT}{subject}"}}'
    yield "    ]\n  }"


def inbox_of(prefix: str, node: str) -> str:
    """The subject below which the node gets its replies."""
    return f"_INBOX_{prefix}.{escape(node)}"


def _reporting(prefix: str, token: str) -> list[str]:
    return [
        f"{prefix}.events.{token}.*.*",
        *(f"$KV.{prefix}_{bucket}.{token}" for bucket in _WRITTEN_BY_NODES),
        f"$JS.API.DIRECT.GET.KV_{prefix}_requests.$KV.{prefix}_requests.{token}",
    ]


def _reading(prefix: str) -> list[str]:
    return [
        "$JS.API.STREAM.INFO.*",
        f"$JS.API.STREAM.MSG.GET.KV_{prefix}_engine",
        "$JS.API.DIRECT.GET.>",
        "$JS.API.CONSUMER.CREATE.*",
        _PULL,
        "$JS.API.CONSUMER.DELETE.*.*",
    ]


def _operating(prefix: str) -> list[str]:
    """The two events are a drill's."""
    return [f"{prefix}.commands.*.*.*", f"{prefix}.events.*.device.lost", f"{prefix}.events.*.device.recovered"]


def _deciding(prefix: str) -> list[str]:
    return [
        f"{prefix}.decisions.>",
        *(f"$KV.{prefix}_{bucket}.>" for bucket in get_args(Bucket) if bucket not in _WRITTEN_BY_NODES),
        "$JS.API.STREAM.CREATE.*",
        "$JS.API.STREAM.UPDATE.*",
        f"$JS.API.STREAM.MSG.DELETE.{prefix}",
    ]
