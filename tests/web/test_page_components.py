"""Ports and fans on the page, in a real browser."""

from datetime import UTC, datetime

from gpu_watchdog.model.records import Report
from support.components import fan, reading
from support.host import Host
from support.inventory import cards
from support.rdma import RdmaCard, add_ports


async def test_a_dead_port_and_a_slow_one_stand_out_and_no_gpu_is_blamed(site, browser, fake_nvml):
    for _ in range(2):
        fake_nvml.add("h100")
    ports = add_ports(host := Host(fake_nvml.root))
    RdmaCard(host, 9, up=False)
    site.use_shipped_rules()
    await site.start()
    site.add_driver("n1", fake_nvml)
    await site.json("node", lambda node: node["health"] == "healthy" and node["components"], name="n1")
    browser.open(f"{site.url}?node=n1")
    await browser.lists(".component .tag", ["healthy", "not watched"])
    await browser.shows(".gpu .fact", "1,980 MHz")
    await browser.shows(".gpu .fact", "70 of 700 W")

    ports[3].down()
    ports[5].up(200)
    await browser.lists(".component .tag", ["faulty", "degraded", "healthy", "not watched"])
    assert browser.texts(".component[data-health=critical] .names") == ["mlx5_3/1"]
    await browser.shows("#returns li", "port mlx5_3/1 works as it did")
    assert browser.texts(".gpu.failed") == []
    node = await site.json("node", name="n1")
    assert node["components"] == (await site.ask("explain", "n1"))["components"]

    browser.open(f"{site.url}?view=report")
    await browser.shows("[data-key='Worst components']", "port mlx5_3/1")
    assert browser.complaints() == []


async def test_forty_fans_take_one_line_and_their_names_stay_text(site, browser):
    name = "<img src=x onerror=alert(1)>" + "W" * 500
    await site.start()
    await site.add_records("n1", gpus := cards("h100", 1))
    await site.add_records("n2", gpus)
    fans = [*(reading(fan(f"FAN{n}")) for n in range(40)), reading(fan(name), "<b>failed</b>", working=False)]
    report = Report(node="n1", time=datetime.now(UTC), gpus=gpus, components=fans)
    await site.bus.put("reports", "n1", report.model_dump_json().encode())
    browser.emulate(width=390)
    browser.open(f"{site.url}?node=n1")
    await browser.lists(".component .tag", ["faulty", "healthy"])
    assert browser.texts(".component .state") == ["<b>failed</b>", "ok"]
    [shown] = browser.texts(".component .names")
    assert shown.startswith("<img src=x")
    assert browser.run("return document.documentElement.scrollWidth") <= 390

    browser.open(f"{site.url}?node=n2")
    await browser.shows(".gpu")
    assert (browser.texts("#components"), browser.complaints()) == ([], [])
