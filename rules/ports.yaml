# RDMA ports: InfiniBand, RoCE and EFA. If five or more nodes lose ports at once, the fault is in the network, and
# none of them is cordoned.
rules:
  - name: port-down
    event: port.down
    for: 4m  # Longer than a card takes to recover, or a person to reseat a cable.
    severity: critical
    actions: [cordon, notify, {notify: owner}]
    until: {for: 10m}

  - name: port-flapping
    event: port.flapped
    count: {at_least: 3, within: 6h}
    severity: critical
    actions: [cordon, notify, {notify: owner}]
    message: "port {{ component.name }} keeps going down and coming back"
    until: {for: 2h}

  # The link may have been set that way on purpose.
  - name: port-degraded
    event: port.degraded
    for: 2m
    actions: [notify, {notify: owner}]
    cooldown: 1h

  - name: port-errors
    event: port.errors
    when: per_minute >= 100
    actions: [notify]
    cooldown: 6h

  # An agent sends at most one of these a minute for each kind of error.
  - name: port-errors-persist
    event: port.errors
    when: per_minute < 100
    count: {at_least: 30, within: 1h}
    actions: [notify]
    message: "port {{ component.name }} has had errors for half an hour or more"
    cooldown: 6h
