"""The agent's metrics, from its latest poll of the GPUs. They do not depend on the bus."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from prometheus_client import Metric

from gpu_watchdog.agent.diff import SIGNALS
from gpu_watchdog.agent.service import Agent
from gpu_watchdog.metrics.endpoint import family
from gpu_watchdog.model.records import Report
from gpu_watchdog.model.snapshot import ComponentReading
from gpu_watchdog.signals import base


def agent_metrics(agent: Agent, name: str) -> Iterator[Metric]:
    node = ["node"]
    yield family("agent_events_waiting", "Events that the bus has yet to take.", node, [(name, agent.events_waiting)])
    if report := agent.report():
        read_at = report.time.timestamp() if report.gpus else None
        yield family("agent_last_read_timestamp_seconds", "When the GPUs were last read.", node, [(name, read_at)])
        counts = Counter(condition.type for condition in report.conditions)
        rows = [(name, kind, count) for kind, count in counts.items()]
        yield family("conditions", "Lasting problems, by the event that raised them.", [*node, "type"], rows)
        yield from _gpus(report)
        yield from _components(name, agent.components())


def _gpus(report: Report) -> Iterator[Metric]:
    """Series are named by slot and card. An index would move a series to another card when one is lost."""

    labels = ["node", "pci", "uuid"]
    gpus = [((report.node, gpu.gpu.pci, gpu.gpu.uuid), gpu) for gpu in report.gpus]
    for metric in (metric for signal in SIGNALS.values() if not signal.components for metric in signal.metrics):
        yield _of_each("gpu_", metric, labels, gpus)
    limits = (
        (*which, sensor, *level)
        for which, gpu in gpus
        for sensor, own in report.thresholds.get(gpu.slot, {}).items()
        for level in own.items()
    )
    meaning = "The temperature at which the agent raises an event."
    yield family("gpu_temperature_threshold_celsius", meaning, [*labels, "sensor", "level"], limits)


def _components(node: str, topics: dict[str, list[ComponentReading]]) -> Iterator[Metric]:
    """Only those that are watched, so that a port with no cable sets off no alert."""
    for topic, readings in topics.items():
        parts = [((node, *vars(each.component).values()), each) for each in readings if each.watched]
        for metric in SIGNALS[topic].metrics if parts else ():
            yield _of_each("", metric, ["node", "kind", "name", "pci"], parts)


def _of_each(prefix: str, metric: base.Metric, labels: list[str], parts: Iterable[tuple[Any, Any]]) -> Metric:
    rows = [
        (*which, *row)
        for which, reading in parts
        for row in (metric.read(reading) if metric.labels else [(metric.read(reading),)])
    ]
    return family(prefix + metric.name, metric.meaning, [*labels, *metric.labels], rows)
