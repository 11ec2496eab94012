import csv
import io
import json
import os
import pty
import subprocess
import time
from datetime import UTC, datetime

import pytest

from gpu_watchdog.model.faults import Hardware
from gpu_watchdog.model.state import NodeState, State
from gpu_watchdog.store import fault_log
from support.commands import COMMAND
from support.fault_records import DAY, HOUR, failure, warning
from support.stored import store_state


@pytest.fixture
def config(tmp_path):
    return {"state_dir": str(tmp_path / "state")}


@pytest.fixture
def keep(config, connect):
    async def keep(*records, days=30, holder="engine-1"):
        await (bus := connect(config)).prepare()
        state = State()
        state.nodes.update({record.node: NodeState() for record in records})
        await store_state(state, bus, holder)
        await fault_log.keep_since(bus, time.time() - days * DAY)
        await fault_log.append(bus, records)
        return bus

    return keep


@pytest.fixture
async def bus(keep):
    now = time.time()
    return await keep(
        failure(now - DAY, now - DAY + 2 * HOUR, labels={"rack": "r1", "row": "a"}, cards=["GPU-1"]),
        warning(now - 2 * DAY, now - DAY, "n2"),
        failure(now - 9 * DAY, now - 8 * DAY, "n2", kind="memory"),
    )


def lines(cli, config, *args):
    done = cli.run("report", *args, config=config)
    assert (done.returncode, done.stderr) == (0, "")
    return [" ".join(line.split()) for line in done.stdout.splitlines()]


async def test_the_table_has_the_totals_the_breakdowns_and_the_worst(bus, cli, config):
    shown = lines(cli, config)
    assert (shown[0][:19], shown[0][-10:]) == ("The last 7d, since ", ": 2 nodes.")
    assert set(shown) >= {
        "Faults 1 1",
        "GPU-hours lost 16.0 192",
        "Time between failures, one node 14d 14d",
        "Time to repair 2h 1d",
        "kind lost GPU 1 (+1) 0 16.0 (+16.0) 2h",
        "kind memory 0 (-1) 0 0 (-192) -",
        "SKU H100 1 1 (+1) 16.0 (-176) 2h",
        "rack r1 1 (+1) 0 16.0 (+16.0) 2h",
        "driver 550.54 1 1 (+1) 16.0 (-176) 2h",
        "node n1 1 (+1) 0 16.0 (+16.0) lost GPU",
        "card GPU-1 1 (+1) 0 16.0 (+16.0) lost GPU (in n1)",
    }


async def test_json_and_csv_have_the_same_figures(bus, cli, config):
    found = cli.json("report", config=config)
    figures = ("faults", "gpu_hours_lost", "mtbf_hours", "mttr_seconds")
    assert [found[name] for name in figures] == pytest.approx([1, 16, 168, 7200])
    rows = list(csv.DictReader(io.StringIO(cli.run("report", "-o", "csv", config=config).stdout)))
    assert [float(rows[0][name]) for name in figures] == pytest.approx([1, 16, 168, 7200])
    assert [row["section"] for row in rows[:2]] == ["total", "previous"]
    for section in ("by_kind", "by_sku", "by_rack", "by_driver", "worst_nodes", "worst_cards", "series"):
        assert [int(row["faults"]) for row in rows if row["section"] == section] == [
            each["faults"] for each in found[section]
        ]


async def test_since_takes_a_duration_or_a_date_and_another_label_can_name_the_rack(bus, cli, config):
    date = datetime.fromtimestamp(time.time() - 10 * DAY, UTC).date().isoformat()
    counts = [
        cli.json("report", "--since", since, config=config)["faults"] for since in ("1h", "2d ago", date, "3650d")
    ]
    assert counts == [0, 1, 2, 2]
    assert cli.json("report", "--rack-label", "row", config=config)["by_rack"][0]["name"] == "a"
    assert 'Warning: No node has the label "rw".' in lines(cli, config, "--rack-label", "rw")


async def test_a_period_starts_exactly_at_the_date_given(bus, cli, config):
    await bus.prepare()
    date = time.strftime("%Y-%m-%d", time.gmtime(time.time() - 3 * DAY))
    assert cli.json("report", "--since", date, config=config)["start"] == f"{date}T00:00:00Z"


@pytest.mark.parametrize("since", ["7", "soon", "0", "2999-01-01", "0001-01-01", ""])
def test_a_bad_period_is_a_mistake_in_usage(cli, config, since):
    done = cli.run("report", "--since", since, config=config)
    assert (done.returncode, done.stdout, "Invalid value for --since" in done.stderr) == (2, "", True)


async def test_an_empty_fleet_and_one_that_never_had_an_engine_get_plain_answers(keep, cli, config, connect):
    done = cli.run("report", config=config)
    assert (done.returncode, done.stderr.startswith("there is no bus at")) == (1, True)
    await connect(config).prepare()
    shown = lines(cli, config)
    assert shown[1].startswith("Warning: No engine has stored ended faults here")
    assert shown[-1] == "No faults were recorded in this period."
    await keep(days=1)
    assert lines(cli, config)[1].endswith("so this covers 1d, and there is no period before.")


async def test_every_output_says_that_a_page_was_skipped(bus, cli, config):
    await bus.put("faults", key := f"{datetime.now(UTC).date()}.7", b"damaged")
    assert key in lines(cli, config)[1]
    assert key in cli.json("report", config=config)["notes"][0]
    assert key in cli.run("report", "-o", "csv", config=config).stderr


async def test_a_large_fleet_takes_no_more_lines_than_a_small_one(keep, cli, config):
    now = time.time()
    names = [
        (f"n{number}", {"kind": f"Xid {number % 6}", "labels": {"rack": f"r{number // 20}"}}) for number in range(900)
    ]
    await keep(*(failure(now - 2 * HOUR, now - HOUR, node, cards=[f"GPU-{node}"], **more) for node, more in names))
    shown = lines(cli, config)
    assert len(shown) <= 32
    assert "rack 41 more 820 0 6,560 -" in shown


async def test_outside_text_stays_text(keep, cli, config):
    now, evil = time.time(), "=evil()\x1b[2J\r\n\N{RIGHT-TO-LEFT OVERRIDE}"
    hardware = Hardware(gpus=1, sku=evil, driver=evil)
    await keep(failure(now - 9, now - 1, evil, kind=evil, labels={"rack": evil}, cards=[evil], hardware=hardware))
    texts = {form: cli.run("report", "-o", form, config=config).stdout for form in ("table", "json", "csv")}
    assert all("evil()" in text and text.replace("\n", "").isprintable() for text in texts.values())
    assert [cell for row in csv.reader(io.StringIO(texts["csv"])) for cell in row if cell.startswith("=")] == []


@pytest.mark.processes
async def test_a_terminal_gets_a_progress_bar_and_the_output_does_not(bus, config):
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "GPU_WATCHDOG_STATE_DIR": config["state_dir"]}
    with os.fdopen(ours, "rb", buffering=0) as terminal, os.fdopen(theirs, "wb") as errors:
        done = subprocess.run(
            [COMMAND, "report", "-o", "json"], stdout=subprocess.PIPE, stderr=errors, env=env, check=True
        )
        assert (json.loads(done.stdout)["faults"], b"Counting faults" in terminal.read(4096)) == (1, True)
