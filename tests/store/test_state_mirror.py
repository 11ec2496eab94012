"""A reader that follows the engine's state sees what one that reads it whole would, and fetches only what is new."""

import pytest

from gpu_watchdog.model.state import Memo, NodeState, State
from gpu_watchdog.store import state_store
from gpu_watchdog.store.state_mirror import StateMirror
from gpu_watchdog.store.state_store import HEAD, Head, StateStore, read_state

NAMES = ["n1", "n1.example", 'a "b"\t']


@pytest.mark.parametrize("every", [1, 3, 7, 12], ids="{} commits between readings".format)
async def test_it_follows_changes_removals_and_compactions(bus, monkeypatch, every):
    monkeypatch.setattr(state_store, "_MAX_COMMITS", 5)
    monkeypatch.setattr(state_store, "_MOST_PARTS", 3)
    state, store, follower = State(), StateStore(bus, Head(), 0), StateMirror()
    for number in range(36):
        state.nodes.put(NAMES[number % 3], NodeState(boot=str(number)))
        state.memos.put(str(number % 2), Memo(value=str(number)))
        if number % 4 == 0:
            state.nodes.remove(NAMES[(number + 1) % 3])
        await store.commit(state, holder="engine-1", lease=600)
        if number % every == 0:
            await follower.catch_up(bus)
            view = follower.view(*NAMES)
            assert (view.state.nodes, view.leader) == ((await read_state(bus))[0].nodes, "engine-1")
            assert (await follower.read_engine(bus)).state.tables == (await read_state(bus))[0].tables


async def test_a_reading_fetches_the_head_and_the_new_parts_alone(bus, monkeypatch):
    state, store, follower, asked, get = State(), StateStore(bus, Head(), 0), StateMirror(), [], bus.get
    monkeypatch.setattr(bus, "get", lambda bucket, key: asked.append(key) or get(bucket, key))
    for name in NAMES[:2]:
        state.nodes.put(name, NodeState())
        await store.commit(state)
        await follower.catch_up(bus)
        await follower.catch_up(bus)
    assert asked == [HEAD, "a.0", HEAD, HEAD, "a.1", HEAD]
