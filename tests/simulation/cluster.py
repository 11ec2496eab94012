"""The scheduler's part in a remedy: the jobs on each GPU, Kubernetes' operands, and Slurm's reboot."""

from gpu_watchdog.model.actions import ActionError
from simulation.scheduler import Scheduler


class Cluster(Scheduler):
    def __init__(self, fleet, like_kubernetes):
        super().__init__(fleet.new_id, like_kubernetes)
        self._fleet, self.rebooting = fleet, set()

    def _move(self, name, chosen):
        machine = self._fleet.machine_of(name)
        jobs = {gpu: job for gpu, job in (machine.jobs if machine else {}).items() if chosen(gpu, job)}
        for gpu, job in jobs.items():
            self._fleet.promises.evicted(name, gpu)
            job.stays -= 1
            if job.stays < 0:
                machine.set_job(gpu, None)
        return [f"job {job.owner.pid}" for job in jobs.values()]

    async def release(self, name, held, rebooted):
        if node := self.nodes.get(name):
            if node.owner == "ours" and name in self.rebooting:
                raise ActionError("Slurm is to reboot the node")
            node.clients_stopped = False
        return await super().release(name, held, rebooted)

    async def drain(self, name, scope):
        return self._move(name, lambda gpu, job: True)

    async def drain_gpus(self, name, work):
        indices = () if self.like_kubernetes else work.indices
        return self._move(name, lambda gpu, job: gpu in indices or job.owner in work.owners)

    async def stop_clients(self, name):
        node = self._node(name)
        were_running, node.clients_stopped = self.like_kubernetes and not node.clients_stopped, self.like_kubernetes
        return ["pod dcgm"] * were_running

    async def restart_clients(self, name):
        if name in self.nodes:
            self.nodes[name].clients_stopped = False

    async def with_clients_stopped(self):
        return [name for name, node in self.nodes.items() if node.clients_stopped]

    async def reboot(self, name):
        if (node := self._node(name)).owner != "ours":
            return False
        if node.presence == "off":
            raise ActionError("Slurm does not reboot a node that it has powered down", permanent=True)
        if name not in self.rebooting and not self._fleet.reboot_through_slurm(name):
            raise ActionError("Slurm has no RebootProgram", permanent=True)
        return True
