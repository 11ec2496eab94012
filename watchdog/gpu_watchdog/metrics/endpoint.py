"""Serves /metrics and the probes from threads. Only the event loop may touch a daemon's state, so it collects there."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, make_wsgi_app, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from gpu_watchdog.config.servers import Address
from gpu_watchdog.logs import log

# A daemon whose loop is stuck must fail its scrape, not answer with the last good figures.
_TIMEOUT = 5.0


class _OnTheLoop(Collector):
    def __init__(self, collect: Callable[[], Iterable[Metric]]) -> None:
        self._collect = collect
        self._loop = asyncio.get_running_loop()

    def collect(self) -> list[Metric]:
        async def all_at_once() -> list[Metric]:
            return list(self._collect())

        return asyncio.run_coroutine_threadsafe(all_at_once(), self._loop).result(_TIMEOUT)


@asynccontextmanager
async def serving(
    address: Address, part: str, collect: Callable[[], Iterable[Metric]], probes: Mapping[str, Callable[[], bool]]
) -> AsyncIterator[None]:
    """`probes` are by path."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_OnTheLoop(collect))
    try:
        server, _ = start_http_server(address.port, address.host, registry)
    except (OSError, UnicodeError) as error:
        raise address.refused(error, f"metrics.{part}") from None
    metrics = make_wsgi_app(registry)

    def answer(request: WSGIEnvironment, start: StartResponse) -> Any:
        if not (probe := probes.get(request["PATH_INFO"])):
            return metrics(request, start)
        start(status := "200 OK" if probe() else "503 Service Unavailable", [("Content-Type", "text/plain")])
        return [f"{status}\n".encode()]

    server.set_app(answer)
    log.info("serving metrics", part=part, url=f"http://{address._replace(port=server.server_port)}/metrics")
    try:
        yield
    finally:
        await asyncio.to_thread(server.shutdown)
        server.server_close()


def family(name: str, meaning: str, labels: Sequence[str], rows: Iterable[Sequence[Any]]) -> Metric:
    """A name that ends in `_total` is a counter. A row whose figure is unknown is left out, never shown as zero."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    metric = kind(f"gpu_watchdog_{name}", meaning, labels=labels)
    for *values, figure in rows:
        if figure is not None:
            metric.add_metric(["" if value is None else str(value) for value in values], float(figure))
    return metric


def single(name: str, meaning: str, figure: float | None) -> Metric:
    return family(name, meaning, (), [(figure,)])
