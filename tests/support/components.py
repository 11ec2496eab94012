"""Ports and fans as the engine and the views get them: events and readings."""

from gpu_watchdog.model.snapshot import Component, ComponentReading


def port(number=3):
    return Component(kind="port", name=f"mlx5_{number}/1", pci=f"0000:{0xA0 + number:02x}:00.0")


def fan(name="FAN1"):
    return Component(kind="fan", name=name)


def reading(component, state="ok", working=True, watched=True):
    return ComponentReading(component=component, state=state, working=working, watched=watched)


def tell(rig, kind, component, /, node="n1", condition="down", **fields):
    """Give the rig an event about a component."""
    key = condition and f"{component.slot}/{condition}"
    return rig.send(kind, node, gpu=None, component=component, condition=key, **fields)
