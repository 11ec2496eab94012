"""Slack, by incoming webhook or by bot token. Only a token can continue a thread, edit, or write to a person.

A thread is stored as `CHANNEL/TS CHANNEL_ID`, with the channel as it is in the settings. Older ones have no id.
"""

import html
import json
import re
import ssl
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import SecretStr, model_validator

from gpu_watchdog.config.receivers import ReceiverSettings
from gpu_watchdog.config.section import mistake
from gpu_watchdog.model.actions import ActionError, Notification
from gpu_watchdog.model.text import one_line
from gpu_watchdog.receivers.blocking import TIMEOUT, BlockingReceiver
from gpu_watchdog.receivers.http import Token, Url, checked_secret, try_connecting
from gpu_watchdog.receivers.render import Message, word, worst
from gpu_watchdog.tls import lenient

if TYPE_CHECKING:
    from slack_sdk import WebClient, WebhookClient

_HEADER_LIMIT = 150
_SECTION_LIMIT = 3000
# Slack does not document this one: it answers msg_blocks_too_long from about 13,000 characters.
_BLOCKS_LIMIT = 12_000

_MARKS = {"critical": "🔴", "warning": "🟠", "info": "🔵", "resolved": "🟢"}
_BAD_MESSAGE = {"invalid_blocks", "invalid_blocks_format", "invalid_payload", "msg_blocks_too_long", "msg_too_long"}
_NO_SUCH_PERSON = {"channel_not_found", "user_not_found", "user_disabled", "cannot_dm_bot"}
_NO_REPLIES = {
    "cannot_reply_to_message",
    "invalid_thread_ts",
    "restricted_action_non_threadable_channel",
    "restricted_action_thread_locked",
    "thread_not_found",
}
# chat.update does not take these.
_ONLY_IN_A_POST = {"mrkdwn": False, "unfurl_links": False, "unfurl_media": False}


class Settings(ReceiverSettings):
    can_reach_owners = True

    kind: Literal["slack"]
    webhook_url: Url | None = None
    webhook_url_file: Path | None = None
    token: Token | None = None
    token_file: Path | None = None
    channel: str | None = None
    api_url: Url = SecretStr("https://slack.com/api/")

    @model_validator(mode="after")
    def _has_one_login(self) -> Self:
        if self.for_owners and not self.has_secret("token"):
            raise mistake("a Slack webhook cannot write to a person; give a token (or token_file)")
        if self.has_secret("webhook_url") == self.has_secret("token"):
            raise mistake("a Slack receiver needs either webhook_url, or token and channel")
        if self.has_secret("token") and not (self.channel or self.for_owners):
            raise mistake('a Slack token needs a channel; put a name that starts with "#" in quotes')
        return self

    @property
    def can_edit(self) -> bool:
        return self.has_secret("token")

    def open(self) -> "Slack":
        return Slack(self)

    def self_check(self) -> str:
        return try_connecting(self.secret("webhook_url") or self.api_url.get_secret_value())


class Slack(BlockingReceiver):
    def __init__(self, settings: Settings) -> None:
        from slack_sdk import WebClient, WebhookClient

        super().__init__("Slack")
        self._channel = settings.channel
        self._client: WebClient | WebhookClient
        # The library's own retries are off, since the engine's are paced and stored.
        options: dict[str, Any] = {"timeout": int(TIMEOUT), "retry_handlers": []}
        options["ssl"] = lenient(ssl.create_default_context())
        if url := checked_secret(settings, "webhook_url"):
            self._client = WebhookClient(url, **options)
        else:
            self._client = WebClient(checked_secret(settings, "token"), settings.api_url.get_secret_value(), **options)

    def deliver(self, batch: Sequence[Notification], to: str | None, thread: str | None) -> str | None:
        from slack_sdk import WebhookClient

        body = _body(batch, for_owner=to is not None) | _ONLY_IN_A_POST
        if isinstance(self._client, WebhookClient):
            if to is not None:
                raise ActionError("Slack: a webhook cannot write to a person; give a token")
            self._post_to_webhook(self._client, body)
            return None
        channel = to or self._channel
        # A thread from before the channel was changed is of no use.
        thread = thread if thread and _parts(thread)[0] == channel else None
        # In the thread alone, few would see it.
        if thread and any(each.needs_person for each in batch):
            body["reply_broadcast"] = True
        return self._post(self._client, body | {"channel": channel}, thread, to)

    def rewrite(self, notification: Notification, thread: str) -> None:
        from slack_sdk import WebhookClient
        from slack_sdk.errors import SlackApiError

        if isinstance(self._client, WebhookClient):
            raise ActionError("Slack: a webhook cannot edit a message; give a token", permanent=True)
        channel, first, channel_id = _parts(thread)
        # It stays the fault's first message, with the severity in its title.
        body = _body([notification.model_copy(update={"status": "opened"})], for_owner=False)
        try:
            self._client.chat_update(channel=channel_id or channel, ts=first, **body)
        except SlackApiError as error:
            answer = error.response
            raise self._refused(answer.status_code, answer.headers, str(answer.get("error")), permanent=False) from None

    def _post(self, client: "WebClient", body: dict[str, Any], thread: str | None, to: str | None) -> str:
        """Returns the thread that the message is in, or starts."""
        from slack_sdk.errors import SlackApiError

        try:
            posted = client.chat_postMessage(**body, thread_ts=thread and _parts(thread)[1])
        except SlackApiError as error:
            answer = error.response
            code = str(answer.get("error"))
            if thread and code in _NO_REPLIES:
                return self._post(client, body, None, to)
            nobody = to is not None and code in _NO_SUCH_PERSON
            raise self._refused(answer.status_code, answer.headers, code, permanent=nobody) from None
        return thread or f"{body['channel']}/{posted['ts']} {posted.get('channel', '')}"

    def _post_to_webhook(self, client: "WebhookClient", body: dict[str, Any]) -> None:
        answer = client.send_dict(body)
        # A mistyped URL can be redirected to a web page, which comes with status 200.
        if answer.status_code // 100 != 2 or answer.body.lstrip().startswith("<"):
            raise self._refused(answer.status_code, answer.headers, answer.body, permanent=False)

    def _refused(self, status: int, headers: Mapping[str, str], code: str, *, permanent: bool) -> ActionError:
        """Only Slack's own error codes are repeated: a proxy's error page may quote the URL."""
        reason = code if re.fullmatch(r"[a-z_]{1,60}", code) else "the answer is not Slack's"
        return self.refusal(status, headers, reason, permanent=permanent or code in _BAD_MESSAGE)


def _parts(thread: str) -> tuple[str, str, str]:
    """The channel, the first message's time stamp, and the channel's id."""
    channel, _, rest = thread.rpartition("/")
    first, _, channel_id = rest.partition(" ")
    return channel, first, channel_id


def _body(batch: Sequence[Notification], *, for_owner: bool) -> dict[str, Any]:
    mark = _MARKS[worst(batch)]
    message = word(batch, for_owner=for_owner, fits=lambda message: _fits(_blocks(mark, message)))
    return {
        # This is what a phone shows before the message is opened.
        "text": _escape(f"{mark} {one_line(message.title, 300)}\n{one_line(message.paragraphs[0], 400)}"),
        "blocks": _blocks(mark, message),
        "parse": "none",
        "link_names": False,
    }


def _blocks(mark: str, message: Message) -> list[dict[str, Any]]:
    """Plain text throughout, as Slack's markup has no way to escape `*` or `_`. Emoji are off for PCI addresses."""
    title = _escape(f"{mark} {message.title}")
    texts = [("header" if _length(title) <= _HEADER_LIMIT else "section", title)]
    texts += [("section", _escape(paragraph)) for paragraph in message.paragraphs]
    return [{"type": kind, "text": {"type": "plain_text", "text": text, "emoji": False}} for kind, text in texts]


def _fits(blocks: list[dict[str, Any]]) -> bool:
    sections_fit = all(_length(block["text"]["text"]) <= _SECTION_LIMIT for block in blocks)
    return sections_fit and len(json.dumps(blocks, ensure_ascii=False).encode()) <= _BLOCKS_LIMIT


def _length(text: str) -> int:
    """In UTF-16 units, the stricter of the two ways to count characters."""
    return len(text.encode("utf-16-le")) // 2


def _escape(text: str) -> str:
    """Slack's apps link a bare URL even in plain text; an invisible word joiner keeps it from looking like one."""
    return html.escape(text, quote=False).replace("://", ":\N{WORD JOINER}//")
