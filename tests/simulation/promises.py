"""Holds the engine's decisions against what is really so on the machines and in the scheduler."""

from gpu_watchdog.fleet.status import list_incidents
from simulation.engine import short

# `silent_after`, and the rounds that it takes to notice.
_NOTICED_AFTER = 90


class BrokenPromiseError(AssertionError):
    pass


def require(holds, promise, *detail):
    if not holds:
        raise BrokenPromiseError(f"{promise}: {' '.join(map(str, detail))}")


class Promises:
    def __init__(self, fleet):
        self._fleet = fleet
        self._held, self._wiped = set(), False
        self._heard, self._stopped, self._limits = {}, set(), []
        self._away, self._failed_commands, self._commands = {}, set(), set()
        self._recreated, self._forgotten, self._silenced = set(), set(), set()

    def _machines(self, name):
        return [each for each in self._fleet.machines + self._fleet.twins if short(each.name) == short(name)]

    def _faults(self, name):
        return [fault for machine in self._machines(name) for fault in machine.faults]

    def _excuse(self, name):
        for machine in self._machines(name):
            for fault in machine.faults + machine.polled:
                fault.excused = True

    def heard(self, machine):
        self._heard[short(machine.name)] = self._fleet.now

    def given(self, given):
        """Anything that the engine's step is about to take."""

    def reading(self, event):
        name = short(event.node)
        if event.type == "release.requested":
            self._held.discard(name)
            self._excuse(name)
        elif event.type == "forget.requested":
            self._forgotten.add(name)
            self._excuse(name)
        elif event.type == "silence.added":
            self._silenced.add(name)
        elif event.type == "hold.requested":
            self._held.add(name)
        elif event.type == "agent.stopped" and not self._machines(name):
            self._stopped.add(name)

    def read(self, event, faults):
        for fault in faults:
            fault.seen = True

    def deleted(self, name):
        self._recreated.add(name)
        self._away |= {machine: self._fleet.now for machine in self._machines(name) if not machine.reachable}

    def wiped(self):
        self._wiped = True
        for machine in self._fleet.machines + self._fleet.twins:
            for fault in machine.faults:
                fault.seen = False

    def stopped(self, machine):
        if len(self._machines(machine.name)) > 1 or short(machine.name) in self._recreated:
            self._away[machine] = self._fleet.now

    def seems_replaced(self, machine):
        self._away[machine] = self._fleet.now

    def time_passed(self):
        """A machine that does not answer, while another has its name or the scheduler drops it, seems replaced."""
        fleet = self._fleet
        for machine in fleet.machines + fleet.twins:
            name = short(machine.name)
            in_doubt = len(self._machines(name)) > 1 or name in self._recreated
            if in_doubt and (not machine.reachable or fleet._ticks <= fleet._lossy_until or not fleet.engine.core):
                self._away[machine] = fleet.now
        since = fleet.engine.started
        living = [name for name, time in self._heard.items() if fleet.now - max(time, since) <= _NOTICED_AFTER]
        count = len(set(living) - self._stopped) if fleet.engine.core else len(self._heard)
        self._limits.append((fleet.now, max(1, count * fleet.share // 100)))

    def decided(self, event):
        self._fleet.tell(
            "    decided", event.node, event.type, *(event.data.get(key, "") for key in ("rule", "reason"))
        )
        if event.type != "incident.resolved" or self._is_under_another_rule(event):
            return
        for machine in self._machines(event.node):
            for fault in machine.faults:
                if event.data["rule"].startswith(fault.kind) and event.slot == fault.slot and fault.seen:
                    fault.seen = False
                    unheard = self._fleet.now - self._away.get(machine, 0) < 120
                    require(fault.excused or unheard, "a lasting fault was called resolved", event.node, fault)

    def _is_under_another_rule(self, resolved):
        """A renamed rule opens a second incident."""
        node, rule = self._fleet.engine.state.nodes.get(resolved.node), resolved.data["rule"]
        others = [each.policy.rule for each in (node.matches if node else ()) if each.event.slot == resolved.slot]
        return any(other != rule and other[:3] == rule[:3] for other in others)

    def called(self, task, before):
        fleet, name = self._fleet, short(task.node)
        fleet.tell("    call", task.kind, task.node, before, "->", fleet.owner(name))
        require(not fleet.engine.dry_run, "a dry run started something", task)
        require(before != "foreign" or fleet.owner(name) == "foreign", "someone else's cordon was lifted", task)
        cordon = fleet.engine.state.nodes[task.node].cordon
        if before != "ours" == fleet.owner(name) and name not in self._held and not cordon.restored:
            out = [each for each in fleet.scheduler.nodes if fleet.owner(each) == "ours" and each not in self._held]
            # A node that was held may still be on its way back.
            out = [each for each in out if not self._is_leaving_a_hold(each) and each not in self._forgotten]
            allowed = max(limit for time, limit in self._limits if time >= cordon.since - 10)
            require(len(out) <= allowed, "the budget was exceeded", out, allowed)

    def _is_leaving_a_hold(self, name):
        engine = self._fleet.engine
        node = engine.state.nodes.get(engine.core.world.record_of(name))
        return node and node.cordon and node.cordon.by_hand

    def ran(self, name, step, error):
        fleet = self._fleet
        fleet.tell("    run", name, step.target, error)
        require(not fleet.engine.dry_run, "a dry run started something", step.target)
        require((step.incident, step.target) not in self._commands, "a command ran twice", name)
        require(step.incident not in self._failed_commands, "a command followed one that failed", name)
        self._commands.add((step.incident, step.target))
        if error:
            self._failed_commands.add(step.incident)

    def checked(self, machine):
        # Until its first round, the node has the requests of the engine before.
        engine = self._fleet.engine
        is_dry = engine.dry_run and self._fleet.now > engine.started + 10
        require(not is_dry, "a dry run started something", "a check on", machine.name)

    def _rows(self):
        rows = {}
        for row in list_incidents(self._fleet.engine.state, self._fleet.now):
            rows.setdefault(short(row["node"]), []).append(row)
        incidents = [(row["node"], row["incident"]) for own in rows.values() for row in own if row["incident"]]
        faults = self._fleet.engine.state.faults.values()
        symptoms = [(fault.node, each.incident) for fault in faults for each in fault.symptoms if each.ended is None]
        require(sorted(incidents) == sorted(symptoms), "an open incident is not in exactly one fault", rows)
        return rows

    def faults_are_accounted_for(self):
        """Each faulty node is out, or `status` gives a true reason why it is not. No other node is out."""
        fleet, rows = self._fleet, self._rows()
        living = {short(machine.name) for machine in fleet.machines}
        out = {name for name in fleet.scheduler.nodes if fleet.owner(name) == "ours"}
        for name in sorted(living):
            shown = {row["cordon"] for row in rows.get(name, ())}
            for fault in (fault for fault in self._faults(name) if not fault.excused):
                kinds = [row["rule"] or "" for row in rows.get(name, ())]
                # While a GPU is lost, nothing else can be read of it.
                hidden = fault.kind != "lost" and any(each.has("lost", fault.gpu) for each in self._machines(name))
                if hidden:
                    continue
                require(any(kind.startswith(fault.kind) for kind in kinds), "a fault has no incident", name, fault)
                spent = sum(not self._is_leaving_a_hold(each) for each in out)
                reasons = {
                    "cordoned": name in out,
                    "cordoned by someone else": fleet.owner(name) == "foreign",
                    # Under a silence, even Slurm's own undrain at a power-down is taken for a person's.
                    "overridden": fleet.scheduler.nodes[name].put_back or name in self._recreated | self._silenced,
                    "waiting for budget": spent >= max(1, len(living) * fleet.share // 100),
                }
                is_true = any(reasons.get(word) for word in shown) or not fleet.engine.settings.scheduler
                require(is_true, "a faulty node is in service", name, shown)
            if not self._faults(name) and len(self._machines(name)) == 1 and name not in self.wait_for_a_person():
                require(name not in out or self._had_twin(name), "a healthy node stays out", name, rows.get(name))

    def _had_twin(self, name):
        return any(short(twin.name) == name for twin in self._fleet.twins)

    def wait_for_a_person(self):
        """Holds, and cordons whose incidents were wiped or forgotten."""
        orphans = {name for name, rows in self._rows().items() if rows[0]["cordon"] == "cordoned, no incident"}
        require(self._wiped or orphans <= self._forgotten, "a cordon lost its incident", orphans)
        return sorted(self._held | orphans)

    def nothing_is_left(self):
        fleet, rows = self._fleet, self._rows()
        for name in sorted({short(machine.name) for machine in fleet.machines}):
            require(fleet.owner(name) in ("free", "foreign"), "a healthy node stays out", name, rows.get(name))
            require(name not in rows, "an incident never ends", rows.get(name))
        gone = [name for name in fleet.engine.state.nodes if short(name) not in {*fleet.scheduler.nodes, "_fleet"}]
        require(not [name for name in gone if fleet.engine.state.nodes[name].is_living], "a dead node counts", gone)
