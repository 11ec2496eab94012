"""One machine whose memory error only the third rung cures, with no dice but for the mishap that a test brings in."""

from simulation.mendable_machine import CYCLE, EVERYTHING, Defect, Job
from simulation.mending_fleet import MendingFleet, owner_of

_SEEDS = {"kubernetes": 0, "slurm": 2, None: 8}


class FullLadder(MendingFleet):
    """The fault goes after each step, and the self-test finds it until the last."""

    def __init__(self, kind):
        super().__init__(_SEEDS[kind])
        self.calm, self.share, self.max_per_day, self._has_jobs = True, 100, 4, False
        [self.machine] = self.machines
        self.engine.start()
        self.wait(2)
        if kind:
            self.machine.jobs = {gpu: Job(owner_of(gpu), self.now, stays=1) for gpu in range(2)}
        self.machine.fail("ecc", 0)
        self.machine.defects["ecc", 0] = Defect(CYCLE, returns_after=None)
        self.rounds = 0

    def _parts(self, seed):
        parts = super()._parts(seed)
        self.size = 1
        return parts

    def _machine(self, name, diskless=False):
        machine = super()._machine(name)
        machine.allowed, machine.cuda = EVERYTHING, "works"
        return machine

    def luck(self, *odds):
        return odds[0]

    def crash_agent(self, lose_state):
        """It is back in the next round."""
        if self.machine.running:
            self._stop(self.machine, clean=False)
            if lose_state:
                self.machine.lose_state()
            self._after((1,), lambda: self.machine.is_off or self.machine.start(self.now))

    def climb(self, mishaps=None):
        """`mishaps` has a function for some rounds. It returns once the ladder is over, and has kept its promises."""
        mishaps = mishaps or {}
        while self.rounds <= max(mishaps, default=2) or not (self.engine.core and self.promises.is_at_rest()):
            mishaps.get(self.rounds, lambda: None)()
            self.wait(1)
            self.rounds += 1
            assert self.rounds < 1000, "a ladder never ends"
        self.wait(2)
        self.promises.ladders_have_ended()
        return self
