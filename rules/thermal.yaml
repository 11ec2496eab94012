# Heat and power. The thresholds come from each GPU, or from agent.temperatures.
rules:
  - name: gpu-too-hot
    event: temperature.crossed
    when: level == "critical"
    for: 2m  # A spike is not worth a node.
    severity: critical
    actions: [cordon, notify]
    remedy: none
    until: {for: 30m}  # A node with no jobs cools down even if its fan is dead.

  - name: gpu-warm
    event: temperature.crossed
    when: level == "warning"
    actions: [notify]
    cooldown: 1h

  - name: gpu-slowed
    event: slowdown.started
    for: 2m
    actions: [notify]
    cooldown: 1h
