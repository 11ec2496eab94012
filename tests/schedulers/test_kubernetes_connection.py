"""Credentials, kubeconfig mistakes and failed requests."""

import asyncio
import base64
import json
import shutil
import socket
import traceback
from types import SimpleNamespace

import httpcore2
import httpx2
import pytest
from pydantic import ValidationError

from gpu_watchdog.config.engine import EngineSettings
from gpu_watchdog.config.problems import ConfigError
from gpu_watchdog.model.actions import ActionError
from gpu_watchdog.schedulers.kubernetes import Settings as KubernetesSettings
from gpu_watchdog.schedulers.kubernetes import connection, plugin

SECRET = "s3cr3t"
V1 = "client.authentication.k8s.io/v1"


def told(raised):
    return "".join(traceback.format_exception(raised.value, limit=0))


def encoded(blob):
    return base64.b64encode(blob.bytes()).decode()


@pytest.fixture
def open_as(kube, open_adapter, tmp_path):
    kube.add_nodes("n1")
    return lambda user, cluster=None, **settings: open_adapter(
        kube.config, kubeconfig=kube.write_kubeconfig(tmp_path / "kubeconfig", user, cluster), **settings
    )


@pytest.fixture
def open_with_plugin(open_as, tmp_path):
    def open_with_plugin(script, **options):
        (tmp_path / "login").write_text(f'#!/bin/sh\ncd "$1"\necho "$KUBERNETES_EXEC_INFO" >>runs\n{script}\n')
        (tmp_path / "login").chmod(0o755)
        return open_as({"exec": {"apiVersion": V1, "command": "./login", "args": [str(tmp_path)]} | options})

    return open_with_plugin


@pytest.mark.parametrize("version", [V1, f"{V1}beta1"])
async def test_an_exec_plugin_runs_once_for_many_requests(kube, open_with_plugin, tmp_path, version):
    env = [{"name": "ANSWER", "value": json.dumps({"status": {"token": kube.token}})}]
    watchdog = open_with_plugin('echo "$ANSWER"', apiVersion=version, env=env, provideClusterInfo=True)
    assert set(await asyncio.gather(*(watchdog.inspect("n1") for _ in range(16)))) == {"free"}
    [info] = map(json.loads, (tmp_path / "runs").read_text().splitlines())
    assert (info["apiVersion"], info["spec"]["interactive"]) == (version, False)
    assert info["spec"]["cluster"]["server"] == kube.url


async def test_an_exec_plugin_runs_again_when_its_token_is_refused(kube, open_with_plugin):
    script = f"""[ -e seen ] && t={kube.token} || t=expired; touch seen; echo '{{"status": {{"token": "'$t'"}}}}'"""
    assert await open_with_plugin(script).cordon("n1", "c1", "lost") == "ours"


@pytest.mark.parametrize(
    ("script", "problem"),
    [(f"echo {SECRET} >&2; exit 3", "status 3"), (f"echo {SECRET}", "no token"), ("echo '[]'", "no token")],
)
async def test_a_failing_exec_plugin_is_reported_without_its_output_and_tried_again(
    open_with_plugin, tmp_path, script, problem
):
    watchdog = open_with_plugin(script)
    for _ in range(2):
        with pytest.raises(ActionError, match=problem) as raised:
            await watchdog.survey()
        assert SECRET not in told(raised)
    assert len((tmp_path / "runs").read_text().splitlines()) == 2


async def test_an_exec_plugin_that_hangs_is_given_up(open_with_plugin, monkeypatch):
    monkeypatch.setattr(plugin, "TIMEOUT", 0.05)
    with pytest.raises(ActionError, match="timed out"):
        await open_with_plugin("sleep 60").survey()


@pytest.mark.parametrize("with_plugin", [False, True])
async def test_a_cordon_uses_the_connection_of_the_last_survey(
    kube, open_as, open_with_plugin, monkeypatch, with_plugin
):
    opened, now, connect = [], [0.0], httpcore2.AnyIOBackend.connect_tcp

    async def counted(*arguments, **options):
        opened.append(await connect(*arguments, **options))
        return opened[-1]

    monkeypatch.setattr(httpcore2.AnyIOBackend, "connect_tcp", counted)
    monkeypatch.setattr("httpcore2._async.http11.time", SimpleNamespace(monotonic=lambda: now[0]))
    script = f"echo '{json.dumps({'status': {'token': kube.token}})}'"
    watchdog = open_with_plugin(script) if with_plugin else open_as({"token": kube.token})
    await watchdog.survey()
    now[0] += EngineSettings().reconcile_interval
    assert (await watchdog.cordon("n1", "c1", "lost"), len(opened)) == ("ours", 1)

    # As if the server had closed it meanwhile.
    opened[0].get_extra_info("socket").shutdown(socket.SHUT_RD)
    assert (await watchdog.inspect("n1"), len(opened)) == ("ours", 2)


async def test_a_client_certificate_inside_the_kubeconfig_works(kube, open_as):
    issued = kube.authority.issue_cert("watchdog", common_name="system:serviceaccount:gpu-watchdog:gpu-watchdog")
    user = {"client-certificate-data": issued.cert_chain_pems[0], "client-key-data": issued.private_key_pem}
    cluster = {"server": kube.url, "certificate-authority-data": encoded(kube.authority.cert_pem)}
    assert await open_as({key: encoded(blob) for key, blob in user.items()}, cluster).inspect("n1") == "free"


async def test_files_are_found_beside_the_kubeconfig_and_a_context_can_be_chosen(kube, open_as, tmp_path):
    shutil.copy(kube.ca_file, tmp_path)
    (tmp_path / "token").write_text(kube.token)
    cluster = {"server": kube.url, "certificate-authority": "ca.crt", "insecure-skip-tls-verify": False}
    assert await open_as({"tokenFile": "token"}, cluster, context="bed").inspect("n1") == "free"
    with pytest.raises(ConfigError, match='unknown context "bad"; did you mean "bed"'):
        open_as({}, context="bad")


async def test_a_pods_service_account_works_and_its_rotated_token_is_read(kube, open_adapter, tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(kube.port))
    shutil.copy(kube.ca_file, tmp_path)
    (tmp_path / "namespace").write_text("gpu-watchdog")
    (tmp_path / "token").write_text("expired")
    watchdog = open_adapter({"kind": "kubernetes"})
    with pytest.raises(ActionError, match="401"):
        await watchdog.survey()
    (tmp_path / "token").write_text(kube.token)
    assert await watchdog.survey() == {}


async def test_no_default_kubeconfig_is_ever_used(kube, open_adapter, tmp_path, monkeypatch):
    (tmp_path / ".kube").mkdir()
    monkeypatch.setenv("KUBECONFIG", str(shutil.copy(kube.kubeconfig, tmp_path / ".kube/config")))
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(ConfigError, match="set kubeconfig"):
        open_adapter({"kind": "kubernetes"})


@pytest.mark.parametrize(
    "text", [None, "", SECRET, f"token: [{SECRET}", f"- {SECRET}", "a: b", f"current-context: a\ncontexts: {SECRET}"]
)
async def test_a_file_that_is_no_kubeconfig_is_refused_without_quoting_it(open_adapter, tmp_path, text):
    if text is not None:
        (tmp_path / "file").write_text(text)
    with pytest.raises(ConfigError, match=f"^{tmp_path}/file") as raised:
        open_adapter({"kind": "kubernetes", "kubeconfig": tmp_path / "file"})
    assert SECRET not in told(raised)


@pytest.mark.parametrize(
    ("user", "cluster", "problem"),
    [
        ({}, {"insecure-skip-tls-verify": True}, "server must look like"),
        ({}, {"server": f"https://127.0.0.1:{SECRET}"}, "not a usable"),
        ({"token": [SECRET]}, None, "not a usable"),
        ({"client-certificate": "absent", "client-key": "absent"}, None, "cannot be loaded"),
        ({"client-certificate-data": SECRET + "==", "client-key-data": SECRET + "=="}, None, "cannot be loaded"),
        ({"token": SECRET, "as": "someone"}, None, '"as" is not supported'),
        ({"exec": {"apiVersion": "v9", "command": "true"}}, None, "unknown exec apiVersion"),
        ({"exec": {"apiVersion": V1, "command": "true", "interactiveMode": "Always"}}, None, "needs a terminal"),
        ({"exec": {"apiVersion": V1, "command": "true", "args": [{"a": SECRET}]}}, None, "must be text"),
    ],
)
async def test_a_mistake_in_a_kubeconfig_is_refused_at_the_start(open_as, user, cluster, problem):
    with pytest.raises(ConfigError, match=problem) as raised:
        open_as(user, cluster)
    assert SECRET not in told(raised)


@pytest.mark.parametrize("token", [SECRET, f"{SECRET}\nmore", f"{SECRET}é"])
async def test_a_bad_token_is_not_repeated(open_as, token):
    with pytest.raises(ActionError) as raised:
        await open_as({"token": token}).inspect("n1")
    assert SECRET not in told(raised)
    assert not raised.value.permanent


async def test_a_server_that_is_away_or_untrusted_is_a_passing_failure(kube, open_as):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for server in (f"https://127.0.0.1:{closed.getsockname()[1]}", kube.url):
            with pytest.raises(ActionError, match="cannot reach") as raised:
                await open_as({"token": kube.token}, {"server": server}).release("n1")
            assert not raised.value.permanent


async def test_a_wrong_address_is_not_taken_for_a_deleted_node(kube, open_as):
    cluster = {"server": f"{kube.url}/apis/wrong", "certificate-authority": str(kube.ca_file)}
    issued = kube.authority.issue_cert("admin", common_name="admin", organization_name="system:masters")
    user = dict.fromkeys(["client-certificate-data", "client-key-data"], encoded(issued.private_key_and_cert_chain_pem))
    with pytest.raises(ActionError, match="404") as raised:
        await open_as(user, cluster).release("n1")
    assert not raised.value.permanent


@pytest.mark.parametrize(
    ("answer", "retry_after"),
    [
        (httpx2.Response(429, headers={"Retry-After": "7"}, text="Too many requests"), 7),
        (httpx2.Response(429, headers={"Retry-After": "soon"}), 1),
        (httpx2.Response(502, text=f"<html>Authorization: {SECRET}"), None),
        (httpx2.Response(500, json=[SECRET]), None),
        (httpx2.Response(200, text=f"<html>{SECRET}"), None),
        (httpx2.ReadTimeout(""), None),
    ],
)
async def test_throttling_and_a_proxys_answers_are_passing_failures(open_as, monkeypatch, answer, retry_after):
    async def respond(*_):
        if isinstance(answer, Exception):
            raise answer
        return answer

    monkeypatch.setattr(httpx2.AsyncHTTPTransport, "handle_async_request", respond)
    with pytest.raises(ActionError) as raised:
        await open_as({"token": SECRET}).cordon("n1", "c1", "lost")
    assert (raised.value.permanent, raised.value.retry_after) == (False, retry_after)
    assert SECRET not in told(raised)


@pytest.mark.parametrize(
    "setting", [{"labels": {"a b": "c"}}, {"labels": {"a": "b c"}}, {"taint": {"key": "A.com/b"}}, {"context": "prod"}]
)
def test_a_setting_that_would_fail_at_the_first_cordon_is_refused_at_the_start(setting):
    with pytest.raises(ValidationError, match=r"not a Kubernetes|needs kubeconfig"):
        KubernetesSettings(kind="kubernetes", **setting)
