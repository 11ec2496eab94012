"""Events about mending a node: the engine's decisions, and the agent's answers."""

from typing import Literal

from pydantic import Field

from gpu_watchdog.model.events.base import EventData, Priority
from gpu_watchdog.model.remedies import step_in_words
from gpu_watchdog.model.snapshot import Gpu, Owner

TaskStatus = Literal["passed", "failed", "refused", "skipped", "unknown"]


class TaskCompleted(EventData):
    """The agent has answered the engine's request for a reset, a reboot, a self-test or the processes on its GPUs."""

    type = "task.completed"
    task: Literal["idle", "reset_gpu", "reboot", "selftest"]
    request: str = Field(description="The id of the engine's request")
    status: TaskStatus = Field(
        description="`refused` and `skipped` mean that nothing was done; `unknown`, that a self-test could not run"
    )
    output: str = ""
    elsewhere: list[Owner] = Field([], description="For `idle`: the processes on the other GPUs. See also `owners`")

    def importance(self) -> Priority:
        return Priority.ROUTINE if self.task == "idle" else Priority.VITAL

    def summary(self) -> str:
        if self.task == "idle":
            return "has no process in the way of the remedy" if self.status == "passed" else f"is busy: {self.output}"
        name = {"reset_gpu": "the GPU reset", "reboot": "the reboot command"}.get(self.task, "the self-test")
        verdict = {"refused": "was refused", "skipped": "was skipped", "unknown": "could not run"}.get(self.status)
        verdict = verdict or ("succeeded" if self.status == "passed" and self.task != "selftest" else self.status)
        return f"{name} {verdict}{': ' * bool(self.output)}{self.output}"


class _AboutLadder(EventData):
    channel = "decisions"
    rule: str
    cause: str = Field(description="The id of the event that led to the cordon")
    dry_run: bool = Field(False, description="True if nothing was done")


class _AboutRung(_AboutLadder):
    step: str = Field(description="`reset_gpu`, `reboot`, or `run` and a command's name")
    gpus: list[Gpu] = Field([], description="Those to reset")

    def _step(self) -> str:
        return step_in_words(self.step, self.gpus)


class RemediationStarted(_AboutRung):
    """A rung of the ladder has begun, with its drain."""

    type = "remediation.started"
    then: list[str] = Field([], description="The steps that would follow if this one fails")

    def summary(self) -> str:
        if self.dry_run:
            return f"would {self._step()}" + (f"; if that fails: {', '.join(self.then)}" if self.then else "")
        return f"is drained to {self._step()}"


class RemediationCompleted(_AboutRung):
    """The fault has gone after this step, and the node is verified. The rule's `until.for` is still to pass."""

    type = "remediation.completed"
    detail: str = Field("", description="What the self-test said")

    def summary(self) -> str:
        return f"is mended by the step to {self._step()}{': ' * bool(self.detail)}{self.detail}"


class RemediationFailed(_AboutRung):
    """A step failed, its fault has come back, or it was called off."""

    type = "remediation.failed"
    error: str
    called_off: bool = Field(False, description="True if the step itself was not carried out")

    def summary(self) -> str:
        return f"the step to {self._step()} {'is called off' if self.called_off else 'failed'}: {self.error}"


class RemediationExhausted(_AboutLadder):
    """The watchdog has given up on the node, and leaves it to a person."""

    type = "remediation.exhausted"
    says = "needs a person: {reason}"
    step: str | None = Field(None, description="The last that was begun")
    tried: list[str] = Field([], description="The steps that were carried out")
    reason: str


class RemediationStopped(EventData):
    """Remedies have failed on `stop_after` nodes in a row, so no more are started."""

    type = "remediation.stopped"
    channel = "decisions"
    cleared_by = ("remediation.resumed",)
    advises = "Look for a cause that these nodes share, such as a bad driver or boot image."
    nodes: list[str]

    def summary(self) -> str:
        return f"remedies are stopped, since they failed on {', '.join(self.nodes)}"


class RemediationResumed(EventData):
    """Remedies are started again."""

    type = "remediation.resumed"
    channel = "decisions"
    says = "remedies are no longer stopped: {reason}"
    ends_when = "a person runs: gpu-watchdog remediate --resume"
    reason: str
