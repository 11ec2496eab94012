tests:
  - name: a port that stays down cordons, until it has been up for ten minutes
    rule: port-down
    events:
      - {event: port.down, reason: no_link, owners: [ada]}
      - {at: 1h, event: port.restored}
    expect:
      - {at: 4m, does: [open, cordon, notify, {notify: owner}], message: mlx5_0/1 is down}
      - {at: 70m, does: [resolve, release, notify]}

  - name: a cable that is reseated does not
    rule: port-down
    events:
      - {event: port.down, reason: no_link}
      - {at: 3m, event: port.restored}
      - {event: port.flapped}
    expect: []

  - name: a switch that fails cordons no node
    rule: port-down
    events:
      - {event: port.down, node: n1}
      - {event: port.down, node: n2}
      - {event: port.down, node: n3}
      - {event: port.down, node: n4}
      - {event: port.down, node: n5}
    expect:
      - {at: 4m, node: n1, does: open}
      - {at: 4m15s, node: n1, does: notify}
      - {at: 4m, node: n2, does: open}
      - {at: 4m15s, node: n2, does: notify}
      - {at: 4m, node: n3, does: open}
      - {at: 4m15s, node: n3, does: notify}
      - {at: 4m, node: n4, does: open}
      - {at: 4m15s, node: n4, does: notify}
      - {at: 4m, node: n5, does: open}
      - {at: 4m15s, node: n5, does: notify}

  - name: the third flap cordons, until there has been none for two hours
    rule: port-flapping
    events:
      - {event: port.flapped}
      - {at: 1h, event: port.flapped}
      - {at: 2h, event: port.flapped}
    expect:
      - {at: 2h, does: [open, cordon, notify], message: keeps going down}
      - {at: 4h, does: [resolve, release, notify]}

  - name: one flap of each of three ports does not
    rule: port-flapping
    events:
      - {event: port.flapped, component: {kind: port, name: mlx5_0/1}}
      - {event: port.flapped, component: {kind: port, name: mlx5_1/1}}
      - {event: port.flapped, component: {kind: port, name: mlx5_2/1}}
    expect: []

  - name: a port at half its rate is told
    rule: port-degraded
    events:
      - {event: port.degraded, kind: rate, value: 200, usual: 400}
      - {at: 1h, event: port.restored}
    expect:
      - {at: 2m, does: [open, notify], message: 200 Gb/s instead of 400}
      - {at: 1h, does: [resolve, notify]}

  - name: an address that is renewed is not
    rule: port-degraded
    events:
      - {event: port.degraded, kind: gid}
      - {at: 30s, event: port.restored}
    expect: []

  - name: a burst of errors is told
    rule: port-errors
    events:
      - {event: port.errors, kind: symbol, delta: 900, per_minute: 900}
    expect:
      - {does: [open, notify, resolve], message: 900 symbol errors}

  - name: a few errors are not
    rule: port-errors
    events:
      - {event: port.errors, kind: symbol, delta: 3, per_minute: 3}
    expect: []

  - name: a few errors in each minute are told after half an hour
    rule: port-errors-persist
    events:
      - {at: 1m, event: port.errors, per_minute: 2}
      - {at: 2m, event: port.errors, per_minute: 2}
      - {at: 3m, event: port.errors, per_minute: 2}
      - {at: 4m, event: port.errors, per_minute: 2}
      - {at: 5m, event: port.errors, per_minute: 2}
      - {at: 6m, event: port.errors, per_minute: 2}
      - {at: 7m, event: port.errors, per_minute: 2}
      - {at: 8m, event: port.errors, per_minute: 2}
      - {at: 9m, event: port.errors, per_minute: 2}
      - {at: 10m, event: port.errors, per_minute: 2}
      - {at: 11m, event: port.errors, per_minute: 2}
      - {at: 12m, event: port.errors, per_minute: 2}
      - {at: 13m, event: port.errors, per_minute: 2}
      - {at: 14m, event: port.errors, per_minute: 2}
      - {at: 15m, event: port.errors, per_minute: 2}
      - {at: 16m, event: port.errors, per_minute: 2}
      - {at: 17m, event: port.errors, per_minute: 2}
      - {at: 18m, event: port.errors, per_minute: 2}
      - {at: 19m, event: port.errors, per_minute: 2}
      - {at: 20m, event: port.errors, per_minute: 2}
      - {at: 21m, event: port.errors, per_minute: 2}
      - {at: 22m, event: port.errors, per_minute: 2}
      - {at: 23m, event: port.errors, per_minute: 2}
      - {at: 24m, event: port.errors, per_minute: 2}
      - {at: 25m, event: port.errors, per_minute: 2}
      - {at: 26m, event: port.errors, per_minute: 2}
      - {at: 27m, event: port.errors, per_minute: 2}
      - {at: 28m, event: port.errors, per_minute: 2}
      - {at: 29m, event: port.errors, per_minute: 2}
      - {at: 30m, event: port.errors, per_minute: 2}
    expect:
      - {at: 30m, does: [open, notify, resolve]}

  - name: a few errors now and then are not
    rule: port-errors-persist
    events:
      - {event: port.errors, per_minute: 2}
      - {at: 20m, event: port.errors, per_minute: 2}
    expect: []
