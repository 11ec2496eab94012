"""Tokens from a kubeconfig's exec plug-in.

lightkube's own support refuses `v1`, has no time limit, and starts one plug-in for each waiting request.
"""

import asyncio
import base64
import json
from pathlib import Path
from typing import Any

import httpx2

from gpu_watchdog.config.problems import ConfigError, unknown
from gpu_watchdog.model.actions import ActionError
from gpu_watchdog.process import ProcessError, run_process

VERSIONS = ("client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1")
TIMEOUT = 20.0


class PluginTransport(httpx2.AsyncHTTPTransport):
    def __init__(self, plugin: dict[str, Any], cluster: dict[str, Any], kubeconfig: Path, **options: Any) -> None:
        super().__init__(**options)
        if (version := plugin.get("apiVersion")) not in VERSIONS:
            raise ConfigError(f"{kubeconfig}: {unknown('exec apiVersion', version, VERSIONS)}")
        if plugin.get("interactiveMode") == "Always":
            raise ConfigError(f"{kubeconfig}: the exec plug-in needs a terminal, which a service does not have")
        command = plugin["command"]
        self._argv = [str(kubeconfig.parent / command) if "/" in command else command, *(plugin.get("args") or [])]
        spec: dict[str, Any] = {"interactive": False}
        if plugin.get("provideClusterInfo") == "true":
            spec["cluster"] = _cluster_info(cluster, kubeconfig)
        self._env = {variable["name"]: variable["value"] or "" for variable in plugin.get("env") or []}
        self._env["KUBERNETES_EXEC_INFO"] = json.dumps({"apiVersion": version, "kind": "ExecCredential", "spec": spec})
        if not all(isinstance(text, str) for text in (*self._argv, *self._env, *self._env.values())):
            raise ConfigError(f"{kubeconfig}: the exec plug-in's command, args and env must be text")
        self._run: asyncio.Task[str] | None = None

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        response = await self._send(request)
        if response.status_code != 401:
            return response
        await response.aclose()
        return await self._send(request)

    async def aclose(self) -> None:
        if self._run:
            self._run.cancel()
            await asyncio.gather(self._run, return_exceptions=True)
        await super().aclose()

    async def _send(self, request: httpx2.Request) -> httpx2.Response:
        """All requests share one run of the plug-in, until it fails or its token is refused."""
        if self._run is None or (self._run.done() and self._run.exception()):
            self._run = asyncio.create_task(self._fetch_token())
        run = self._run
        request.headers["Authorization"] = f"Bearer {await asyncio.shield(run)}"
        response = await super().handle_async_request(request)
        if response.status_code == 401 and self._run is run:
            self._run = None
        return response

    async def _fetch_token(self) -> str:
        """Nothing that the plug-in prints is repeated, since any of it may be secret."""
        plugin = f"the kubeconfig's exec plug-in {self._argv[0]}"
        try:
            finished = await run_process(self._argv, timeout=TIMEOUT, env=self._env)
        except ProcessError as error:
            raise ActionError(f"the kubeconfig's exec plug-in failed: {error}") from None
        if finished.status != 0:
            raise ActionError(f"{plugin} ended with status {finished.status}; run it by hand to see why")
        try:
            return str(json.loads(finished.stdout)["status"]["token"])
        except (ValueError, LookupError, TypeError):
            raise ActionError(f"{plugin} gave no token; client certificates from a plug-in are not supported") from None


def _cluster_info(cluster: dict[str, Any], kubeconfig: Path) -> dict[str, Any]:
    info = {key: cluster.get(key) for key in ("server", "certificate-authority-data", "insecure-skip-tls-verify")}
    if authority := cluster.get("certificate-authority"):
        info["certificate-authority-data"] = base64.b64encode((kubeconfig.parent / authority).read_bytes()).decode()
    for extension in cluster.get("extensions") or []:
        if extension["name"] == "client.authentication.k8s.io/exec":
            info["config"] = extension["extension"]
    return {key: value for key, value in info.items() if value}
