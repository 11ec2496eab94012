tests:
  - name: heat that lasts cordons, until the GPU has been cool for half an hour
    rule: gpu-too-hot
    events:
      - {event: temperature.crossed, level: critical, celsius: 93}
      - {at: 10m, event: temperature.recovered, celsius: 60}
    expect:
      - {at: 2m, does: [open, cordon, notify], message: 93 °C}
      - {at: 40m, does: [resolve, release, notify]}

  - name: spikes do not add up
    rule: gpu-too-hot
    events:
      - {event: temperature.crossed, level: critical}
      - {at: 90s, event: temperature.recovered}
      - {at: 100s, event: temperature.crossed, level: critical}
      - {at: 190s, event: temperature.recovered}
    expect: []

  - name: a warning never cordons
    rule: gpu-too-hot
    events:
      - {event: temperature.crossed, level: warning}
    ignore: gpu-warm
    expect: []

  - name: a GPU that hovers at the warning is told once an hour
    rule: gpu-warm
    events:
      - {event: temperature.crossed, level: warning}
      - {at: 5m, event: temperature.recovered}
      - {at: 10m, event: temperature.crossed, level: warning}
      - {at: 15m, event: temperature.recovered}
    expect:
      - {does: [open, notify]}
      - {at: 5m, does: [resolve, notify]}
      - {at: 10m, does: open}
      - {at: 15m, does: resolve}

  - name: the critical level is not a second warning
    rule: gpu-warm
    events:
      - {event: temperature.crossed, level: critical}
    ignore: gpu-too-hot
    expect: []

  - name: a lasting slowdown is told
    rule: gpu-slowed
    events:
      - {event: slowdown.started, cause: power_brake}
      - {at: 1h, event: slowdown.ended}
    expect:
      - {at: 2m, does: [open, notify]}
      - {at: 1h, does: [resolve, notify]}

  - name: a short one is not
    rule: gpu-slowed
    events:
      - {event: slowdown.started}
      - {at: 1m, event: slowdown.ended}
    expect: []

  - name: heat goes to a person, and gets no remedy
    rule: gpu-too-hot
    engine: {remediation: {}}
    events:
      - {event: temperature.crossed, level: critical}
    expect:
      - {at: 2m, does: [open, cordon, notify]}
