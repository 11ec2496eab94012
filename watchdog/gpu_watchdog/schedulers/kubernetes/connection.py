"""Builds the client from the configured kubeconfig or the pod's account, and reports its errors without secrets."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import httpx2
import lightkube
from lightkube import ApiError, AsyncClient, KubeConfig
from lightkube.config.client_adapter import verify_cluster

from gpu_watchdog.config.kubeconfig import SERVICE_ACCOUNT, read_kubeconfig
from gpu_watchdog.config.problems import ConfigError
from gpu_watchdog.model.actions import ActionError
from gpu_watchdog.model.text import one_line
from gpu_watchdog.schedulers.kubernetes import Settings
from gpu_watchdog.schedulers.kubernetes.plugin import PluginTransport
from gpu_watchdog.tls import lenient

# An idle connection outlasts the default `reconcile_interval`, so each survey keeps one open for the next cordon.
# It is dropped before a load balancer would drop it, which is commonly after 60 s.
_LIMITS = httpx2.Limits(max_connections=100, max_keepalive_connections=20, keepalive_expiry=45)


def connect(settings: Settings, manager: str) -> AsyncClient:
    path = settings.kubeconfig
    try:
        return _from_file(path.absolute(), settings.context, manager) if path else _in_cluster(manager)
    except OSError as error:
        problem = f"a certificate, key or token that it needs cannot be loaded: {error.strerror}"
    except (lightkube.ConfigError, httpx2.InvalidURL, ValueError, TypeError, LookupError, AttributeError):
        # Their text may quote a secret.
        problem = "not a usable kubeconfig; check it with `kubectl config view`" if path else "incomplete"
    raise ConfigError(f"{path or SERVICE_ACCOUNT}: {problem}")


def _in_cluster(manager: str) -> AsyncClient:
    if "KUBERNETES_SERVICE_HOST" not in os.environ or not (SERVICE_ACCOUNT / "token").exists():
        raise ConfigError("engine.scheduler: this is not a pod with a service account, so set kubeconfig")
    return _client(KubeConfig.from_service_account(SERVICE_ACCOUNT).get(), manager)


def _from_file(path: Path, context_name: str | None, manager: str) -> AsyncClient:
    cluster, user = read_kubeconfig(path, context_name, "set engine.scheduler.context")
    plugin = user.pop("exec", None)

    chosen = {"cluster": cluster, "user": user, "context": {"cluster": "chosen", "user": "chosen"}}
    config: Any = KubeConfig.from_dict(
        {f"{kind}s": [{"name": "chosen", kind: value}] for kind, value in chosen.items()}, path
    ).get("chosen")
    if plugin:
        return _client(config, manager, partial(PluginTransport, plugin, cluster, path))
    return _client(config, manager)


def _client(config: Any, manager: str, transport: Callable[..., Any] = httpx2.AsyncHTTPTransport) -> AsyncClient:
    tls = lenient(verify_cluster(config.cluster, config.user, config.abs_file, trust_env=False))
    return AsyncClient(config, field_manager=manager, trust_env=False, transport=transport(verify=tls, limits=_LIMITS))


def is_gone(error: ApiError) -> bool:
    """The API server names what it lacks. A bare 404 comes from a proxy or a wrong address, and proves nothing."""
    return error.response.status_code == 404 and bool(error.status.details and error.status.details.name)


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise _refusal(error) from None
    except httpx2.TimeoutException:
        raise ActionError("Kubernetes did not answer in time") from None
    except httpx2.ConnectError as error:
        raise ActionError(f"cannot reach Kubernetes: {one_line(str(error), 200)}") from None
    except (httpx2.HTTPError, lightkube.ConfigError, OSError, ValueError) as error:
        # The text of these can quote a header, and so the token.
        problem = f"the request to Kubernetes failed ({type(error).__name__}); check the address and credentials"
        raise ActionError(problem) from None


def _refusal(error: ApiError) -> ActionError:
    code = error.response.status_code
    # Only the API server's own words are repeated: a proxy's error page may echo the request.
    words = error.status.message if error.status.status == "Failure" else None
    problem = f"Kubernetes answered {code}: {one_line(words or error.response.reason_phrase, 400)}"
    if code == 403:
        problem += "; deploy/rbac.yaml lists the rights needed"
    if code == 429:
        wait = error.response.headers.get("Retry-After", "")
        return ActionError(problem, retry_after=float(wait) if wait.isdecimal() else 1.0)
    return ActionError(problem, permanent=code == 422 or is_gone(error))
