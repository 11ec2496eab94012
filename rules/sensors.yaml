# Fans and power supplies. A server has spares of both, so these only notify; the GPUs' own heat is what cordons.
rules:
  - name: fan-failed
    event: sensor.failed
    when: component.kind == "fan" && !(reason in ["predicted", "redundancy_lost"])
    actions: [notify]
    until: {for: 10m}  # A dying fan stops and starts.

  - name: power-supply-failed
    event: sensor.failed
    when: component.kind == "power supply" && !(reason in ["predicted", "redundancy_lost"])
    actions: [notify]
    until: {for: 10m}

  - name: redundancy-lost
    event: sensor.failed
    when: reason == "redundancy_lost"
    actions: [notify]
    until: {for: 10m}

  - name: fan-or-supply-failing
    event: sensor.failed
    when: reason == "predicted"
    actions: [notify]
    cooldown: 6h
