tests:
  - name: a card that fails and is revived is told, and does not cordon
    rule: port-driver-error
    events:
      - {event: port.logged, level: card}
      - {at: 10s, event: port.logged, level: card, first: false}
    expect:
      - {does: [open, notify], message: Network card stopped working}
      - {at: 10m10s, does: [resolve, notify]}

  - name: a port that only loses its link has nothing from its driver
    rule: port-driver-error
    events:
      - {event: port.down, reason: no_link}
      - {at: 1m, event: port.restored}
    expect: []

  - name: one error in the host's memory is told
    rule: host-memory-error
    events:
      - {event: mce.logged, module: DIMM_A1}
    expect:
      - {does: [open, notify, resolve], message: "host's memory (DIMM_A1)"}

  - name: its further lines are not
    rule: host-memory-error
    events:
      - {event: mce.logged, first: false}
    expect: []

  - name: the second error in a day cordons until a reboot
    rule: repeated-host-memory-errors
    ignore: host-memory-error
    events:
      - {event: mce.logged}
      - {at: 23h, event: mce.logged}
      - {at: 24h, event: node.rebooted}
    expect:
      - {at: 23h, does: [open, cordon, notify]}
      - {at: 24h5m, does: [resolve, release, notify]}

  - name: errors days apart, further lines, and errors from before the agent started do not
    rule: repeated-host-memory-errors
    ignore: host-memory-error
    events:
      - {event: mce.logged, level: earlier}
      - {at: 1h, event: mce.logged}
      - {event: mce.logged, first: false}
      - {at: 26h, event: mce.logged}
    expect: []
