"""Reboots that outlast ResumeTimeout on real Slurm, which looks for them every 30 s. Each node tells one story."""

import pytest

from gpu_watchdog.model.actions import ActionError
from support.slurm import NODES, running_cluster


@pytest.fixture
def slurm_cluster(request):
    with running_cluster(resume_timeout=1, return_to_service=request.param) as cluster:
        yield cluster


async def time_out(slurm, watchdog, nodes):
    for node in nodes:
        await watchdog.cordon(node, "c1", "lost")
        assert await watchdog.reboot(node)
    slurm.daemons.wait_until(lambda: all(map(slurm.reboots, nodes)))
    for node in nodes:
        slurm.stop_slurmd(node)
    slurm.daemons.wait_until(lambda: all(slurm.reason(node).endswith("reboot timed out") for node in nodes))


@pytest.mark.parametrize("slurm_cluster", [1], indirect=True)
async def test_a_node_that_slurm_gave_up_on_is_ours_until_it_is_back_in_service(slurm_cluster, open_adapter):
    slurm = slurm_cluster

    def watchdog():
        """As after a restart of the engine."""
        return open_adapter(slurm.config)

    await time_out(slurm, watchdog(), NODES)

    # A power cycle, after which a GPU is missing at first.
    assert await watchdog().inspect("n1", held=True) == "ours"
    assert (await watchdog().survey())["n1"] == "ours"
    slurm.update("n1", "state=noresp")
    with pytest.raises(ActionError, match="slurmd has not answered") as raised:
        await watchdog().release("n1", held=True, rebooted=True)
    assert not raised.value.permanent
    for gpus in (7, 8):
        slurm.register("n1", gpus, booted=True)
        assert await watchdog().inspect("n1", held=True) == "ours"
    assert {"DOWN", "DRAIN"} <= slurm.flags("n1")

    # It comes up late, and nobody has looked meanwhile.
    slurm.register("n2", booted=True)
    for node in ("n1", "n2"):
        assert await watchdog().release(node, held=True, rebooted=True) == "free"
        assert slurm.job_state(slurm.submit(node)) == "RUNNING"

    # The reboot was not ours; or a person has taken the node.
    slurm.update("n4", "state=down", "reason=RMA 12")
    for node, rebooted in (("n3", False), ("n4", True)):
        slurm.register(node, booted=True)
        assert await watchdog().release(node, held=True, rebooted=rebooted) == "foreign"
        assert "DOWN" in slurm.flags(node)
    assert await watchdog().survey() == {"n3": "foreign", "n4": "foreign"}
    assert slurm.reason("n4") == "RMA 12"


@pytest.mark.parametrize("slurm_cluster", [2], indirect=True)
async def test_a_late_node_stays_drained_where_slurm_returns_every_node_that_registers(slurm_cluster, open_adapter):
    slurm, watchdog = slurm_cluster, open_adapter(slurm_cluster.config)
    await time_out(slurm, watchdog, ["n1"])
    assert await watchdog.inspect("n1", held=True) == "ours"
    slurm.register("n1", booted=True)
    assert slurm.flags("n1") == {"IDLE", "DRAIN"}
    assert await watchdog.release("n1", held=True, rebooted=True) == "free"
