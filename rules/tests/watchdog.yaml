tests:
  - name: silence is told, and never cordons
    rule: node-silent
    events:
      - {event: node.silent, seconds: 60}
      - {at: 2h, event: node.reporting}
    expect:
      - {does: [open, notify]}
      - {at: 2h, does: [resolve, notify]}

  - name: a paused agent is not silent
    rule: node-silent
    events:
      - {event: agent.paused, until: 30m}
      - {at: 30m, event: agent.resumed}
    expect: []

  - name: a GPU node with no agent is told, and never cordons
    rule: node-unwatched
    events:
      - {event: node.unwatched}
      - {at: 2h, event: node.reporting}
    expect:
      - {does: [open, notify]}
      - {at: 2h, does: [resolve, notify]}

  - name: a node that has an agent is watched
    rule: node-unwatched
    events:
      - {event: agent.started}
    expect: []

  - name: two machines with one name are told
    rule: node-duplicated
    events:
      - {event: node.duplicated}
      - {at: 2h, event: node.unique}
    expect:
      - {does: [open, notify]}
      - {at: 2h, does: [resolve, notify]}

  - name: a replacement is no duplicate
    rule: node-duplicated
    events:
      - {event: node.replaced}
    expect: []

  - name: a flood is told, and never cordons
    rule: node-flooding
    events:
      - {event: node.flooding, sender: node-1, per_second: 20}
    expect:
      - {does: [open, notify, resolve], message: flooding}

  - name: a burst of errors is no flood
    rule: node-flooding
    events:
      - {event: xid.logged, code: 45, count: 100000}
    expect: []

  - name: a cordon that has to wait is told, and goes ahead when there is room
    rule: budget-exhausted
    engine: {max_cordoned: 1}
    events:
      - {event: repair.failed, node: node-1}
      - {at: 1m, event: repair.failed, node: node-2}
      - {at: 1h, event: device.replaced, node: node-1}
    ignore: memory-repair-failed
    expect:
      - {at: 1m, node: _fleet, does: [open, notify]}
      - {at: 1h, node: node-2, rule: memory-repair-failed, does: cordon}
      - {at: 1h1m, node: _fleet, does: [resolve, notify]}

  - name: a full budget is no trouble while nothing waits
    rule: budget-exhausted
    engine: {max_cordoned: 1}
    events:
      - {event: repair.failed}
    ignore: memory-repair-failed
    expect: []

  - name: failed actions are told every ten minutes
    rule: action-failed
    events:
      - {event: action.failed, action: cordon, error: forbidden}
      - {at: 9m, event: action.failed}
      - {at: 10m, event: action.failed}
    expect:
      - {does: [open, notify, resolve], message: forbidden}
      - {at: 9m, does: [open, resolve]}
      - {at: 10m, does: [open, notify, resolve]}

  - name: a cordon that works is no failure
    rule: action-failed
    events:
      - {event: device.lost}
    ignore: gpu-lost
    expect: []

  - name: an orphaned cordon is told
    rule: cordon-orphaned
    events:
      - {event: cordon.orphaned}
    expect:
      - {does: [open, notify, resolve]}

  - name: a cordon with an incident is no orphan
    rule: cordon-orphaned
    events:
      - {event: device.lost}
    ignore: gpu-lost
    expect: []

  - name: a rule that fails on an event is told
    rule: rule-failed
    events:
      - {event: rule.failed, rule: gpu-warm, error: division by zero}
    expect:
      - {rule: gpu-warm, does: fail}
      - {does: [open, notify, resolve], message: division by zero}

  - name: the shipped rules do not fail on an event that names no GPU
    rule: rule-failed
    events:
      - {event: xid.logged, code: 45, gpu: none}
      - {event: device.lost, gpu: none, expected: 8, found: 7}
    ignore: gpu-lost
    expect: []

  - name: a stop of the remedies is told, until they are resumed
    rule: remediation-stopped
    events:
      - {event: remediation.stopped, node: _fleet, nodes: [node-1, node-2, node-3]}
      - {at: 2h, event: remediation.resumed, node: _fleet}
    expect:
      - {node: _fleet, does: [open, notify], message: "node-1, node-2, node-3"}
      - {at: 2h, node: _fleet, does: [resolve, notify]}

  - name: one node that is left to a person is no stop
    rule: remediation-stopped
    events:
      - {event: remediation.exhausted, rule: gpu-lost}
    expect: []
