"""The life cycle of a fault: each incident joins one, and it is over once they have all ended and stayed away.

model/faults.py decides which belong together.
"""

from gpu_watchdog.engine.core.world import World
from gpu_watchdog.model.events.base import Event, Sign
from gpu_watchdog.model.events.catalog import typed
from gpu_watchdog.model.faults import (
    MANY,
    WAVE_GAP,
    WAVE_LENGTH,
    Fault,
    Hardware,
    Symptom,
    fault_for,
    kind_of,
    record_of,
)
from gpu_watchdog.model.snapshot import Gpu
from gpu_watchdog.model.state import Match, State
from gpu_watchdog.model.subjects import FLEET

SETTLE = 5.0
"""How long a symptom must stay away to be over. A rule's own probation counts towards it."""
LONGEST_SETTLE = 600.0
_RELAPSE_FACTOR = 3
MAX_UNRECORDED = 50_000
_MAX_WAITING = 16
_MOST_EARLIER_CARDS = 8
_MAX_SYMPTOMS, _MAX_SLOTS, _MAX_OWNERS, _MAX_WAVES = 128, 32, 16, 8


def symptom_of(state: State, match: Match, event: Event, message: str, now: float) -> Symptom:
    data, policy, time = typed(event), match.policy, min(event.time.timestamp(), now)
    sign = data.sign() if data else Sign(event.type)
    # What a rule takes the node out for is a fault of the machine, whatever its event.
    role = "symptom" if sign.role == "apart" and policy.takes_node_out and not policy.is_operators else sign.role
    next_step = data.next_step() if data else None
    if policy.manual and not policy.is_operators and not next_step:
        next_step, sign = "Have the machine checked and repaired, and then release it.", sign._replace(need="replace")
    return Symptom(
        incident=state.incidents[match.group].id,
        rule=policy.rule,
        severity=policy.severity,
        takes_node_out=policy.takes_node_out,
        one_off=match.is_one_off,
        kind=sign.kind,
        role=role,
        need=sign.need if next_step else "none",
        next_step=next_step,
        event_type=event.type,
        message=message,
        gpu=event.data.get("gpu"),
        component=event.component,
        slots=[event.slot] if event.slot else [],
        owners=event.data.get("owners", [])[:_MAX_OWNERS],
        blame=data.blame() if data else "unknown",
        began=time,
        seen=time,
        opened=now,
    )


def adopt_incidents(state: State) -> None:
    """Gives a fault to each incident that an older engine opened. Readers do so too, and come to the same result.

    Its messages go on by incident, in the threads that they have.
    """
    if state.faults or not state.incidents:
        return
    for node in state.nodes.values():
        faults: dict[str, Fault] = {}
        firsts = {match.group: match for match in reversed(node.matches) if match.in_incident}
        for match in sorted(firsts.values(), key=lambda each: state.incidents[each.group].opened):
            symptom = symptom_of(state, match, match.event, match.message, state.incidents[match.group].opened)
            fault = _join(state, match, symptom, list(faults.values()))
            faults[fault.id] = fault


def _join(state: State, match: Match, symptom: Symptom, faults: list[Fault]) -> Fault:
    name, drill = match.event.node, bool(match.event.data.get("drill"))
    if fault := fault_for(symptom, (each for each in faults if each.drill == drill)):
        fault.symptoms.append(symptom)
        return state.faults.edit(fault.id)
    labels = state.nodes[name].labels
    return state.faults.put(match.id, Fault(id=match.id, node=name, labels=labels, symptoms=[symptom], drill=drill))


def find(world: World, node: str, incident: str) -> tuple[Fault, Symptom] | None:
    """While the incident is open on that node."""
    if (fault := world.fault_of.get((node, incident))) is None:
        return None
    return next((fault, each) for each in reversed(fault.symptoms) if each.incident == incident)


def add(world: World, match: Match, event: Event, message: str) -> bool:
    """For each event that a match in an incident is given. Returns whether it tells more of a known symptom."""
    new = symptom_of(world.state, match, event, message, world.now)
    if found := find(world, event.node, new.incident):
        world.state.faults.edit(found[0].id)
        tells_more = _update(found[1], new)
        _follow_wave(world, found[0])
        return tells_more
    fault = _join(world.state, match, new, world.faults_on(event.node))
    if len(fault.symptoms) == 1:
        _begin(world, fault, can_relapse=not match.policy.is_operators)
    world.fault_of[event.node, new.incident] = fault
    # A relapse takes the place of its symptom. Only a node's own incident will tell its receivers of the end.
    for old in [each for each in fault.symptoms if each.ended and match.is_own_incident and _is_relapse(new, each)]:
        fault.symptoms.remove(old)
        new.began, new.opened, new.notified = old.began, old.opened, [*new.notified, *old.notified]
        fault.quiet = fault.quiet if new.one_off else max(fault.quiet, _quiet_after(world, old.ended or 0))
    if len(fault.symptoms) > _MAX_SYMPTOMS and (
        spare := [each for each in fault.symptoms[1:] if each.is_over or (each.ended and each.one_off)]
    ):
        fault.symptoms.remove(max(spare, key=lambda symptom: symptom.depth))
    _follow_wave(world, fault)
    return False


def follow_card(world: World, match: Match, event: Event, message: str) -> None:
    """The match's fault has shown on a new card in its slot. Messages name that one, and the record both."""
    if found := find(world, event.node, world.state.incidents[match.group].id):
        fault, own = found
        world.state.faults.edit(fault.id)
        gpu = Gpu.model_validate(event.data["gpu"])
        for symptom in (each for each in fault.symptoms if each.gpu and each.gpu.pci == gpu.pci):
            if symptom.gpu and symptom.gpu.uuid not in (None, gpu.uuid):
                symptom.earlier_cards = [*symptom.earlier_cards, str(symptom.gpu.uuid)][-_MOST_EARLIER_CARDS:]
            symptom.gpu, symptom.message = gpu, message if symptom is own else symptom.message


def _is_relapse(new: Symptom, old: Symptom) -> bool:
    return (new.rule, new.one_off, new.slots[:1]) == (old.rule, old.one_off, old.slots[:1])


def _update(old: Symptom, new: Symptom) -> bool:
    """One rule may match several Xids of a GPU, or several GPUs of a node."""
    old.slots = list(dict.fromkeys([*old.slots, *new.slots]))[:_MAX_SLOTS]
    old.owners = [*old.owners, *(each for each in new.owners if each not in old.owners)][:_MAX_OWNERS]
    is_deeper, is_stronger = new.depth[:-1] < old.depth[:-1], new.strength > old.strength
    old.seen = max(old.seen, new.seen)
    says_more = is_deeper or (is_stronger and new.role == old.role)
    changes = ("kind", "role", "event_type", "message", "gpu", "component", "blame") if says_more else ()
    for name in (*changes, *(("need", "next_step") if is_stronger else ())):
        setattr(old, name, getattr(new, name))
    return is_deeper or is_stronger


def _begin(world: World, fault: Fault, can_relapse: bool) -> None:
    if (
        can_relapse
        and not (fault.drill or fault.cause.one_off)
        and (memo := world.state.memos.get(_relapse_key(fault)))
    ):
        fault.quiet = _quiet_after(world, float(memo.value))
    world.index_fault(fault)


def _follow_wave(world: World, fault: Fault) -> None:
    if fault.drill or fault.node == FLEET or (cause := fault.cause).one_off or len(fault.waves) == _MAX_WAVES:
        return
    if (kind := cause.kind) != kind_of(fault.wave or ""):
        memo = world.state.memos.get(key := f"wave {kind}")
        first, _, start = (memo.value if memo else f"{fault.id} {world.now}").partition(" ")
        world.remember(key, f"{first} {start}", min(WAVE_GAP, float(start) + WAVE_LENGTH - world.now))
        wave = f"{kind} {first}"
        fault.waves = [*(each for each in fault.waves if each != wave), wave]
        world.index_fault(fault)
        members = world.waves[wave]
        for key in members if len(members) == MANY else [fault.id] * (len(members) > MANY):
            world.state.faults.edit(key).one_of_many = True


def _relapse_key(fault: Fault) -> str:
    return f"relapse {fault.node!r} {fault.symptoms[0].kind} {''.join(fault.symptoms[0].slots[:1])}"


def _quiet_after(world: World, ended: float) -> float:
    """What has come back must stay away for longer than it did."""
    return min(max(_RELAPSE_FACTOR * (world.now - ended), SETTLE), LONGEST_SETTLE)


def end(world: World, match: Match) -> None:
    """The last match of its incident on its node has ended."""
    if found := find(world, match.event.node, world.state.incidents[match.group].id):
        fault, symptom = found
        del world.fault_of[fault.node, symptom.incident]
        quiet = SETTLE if symptom.one_off else max(SETTLE, fault.quiet) - match.policy.probation
        # A single event waits for a cause to follow, but each that waits is compared with the next.
        is_burst = symptom.one_off and len(world.faults_on(fault.node)) > _MAX_WAITING
        # No probation is finished while the engine catches up. Unless the node was out meanwhile, that is no downtime.
        cordon = world.state.nodes[fault.node].cordon
        was_over = match.stage == "served" and not (cordon and cordon.announced)
        symptom.ended = (was_over and match.since) or world.now
        symptom.overruled = (match.condition_open or match.awaits_event) and not match.policy.manual
        symptom.settles = world.now + (0 if fault.drill or match.policy.is_operators or is_burst else quiet)
        world.timers.set("fault", world.state.faults.edit(fault.id).id, symptom.settles)


def wake(world: World, key: str) -> None:
    if (fault := world.state.faults.get(key)) is None:
        return
    was_open = bool(fault.remaining)
    for symptom in fault.symptoms:
        if symptom.settles is not None and symptom.settles <= world.now:
            world.state.faults.edit(key)
            symptom.settles = None
        world.timers.set("fault", key, symptom.settles)
    if was_open and not fault.remaining:
        _close(world, fault)
    if not fault.remaining and not world.notices_about[key]:
        world.remove_fault(fault)


def _close(world: World, fault: Fault) -> None:
    unrecorded = world.state.unrecorded
    world.close_fault(fault)
    if fault.wave:
        world.remember(_relapse_key(fault), str(max(each.ended or 0 for each in fault.symptoms)), LONGEST_SETTLE)
    if record := record_of(fault):
        unrecorded.put(record.id, record)
    if len(unrecorded) > MAX_UNRECORDED:
        unrecorded.remove(next(iter(unrecorded)))


def described(world: World, hardware: dict[str, Hardware]) -> None:
    for table in (world.state.faults, world.state.unrecorded):
        for key in hardware.keys() & table.keys():
            table.edit(key).hardware = hardware[key]
