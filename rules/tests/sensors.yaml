tests:
  - name: a fan that stops is told
    rule: fan-failed
    events:
      - {event: sensor.failed, reason: too_slow}
      - {at: 1h, event: sensor.recovered}
    expect:
      - {does: [open, notify], message: fan FAN1 has failed}
      - {at: 70m, does: [resolve, notify]}

  - name: a fan that stops and starts is one incident
    rule: fan-failed
    events:
      - {event: sensor.failed, reason: too_slow}
      - {at: 5m, event: sensor.recovered}
      - {at: 10m, event: sensor.failed, reason: too_slow}
      - {at: 15m, event: sensor.recovered}
    expect:
      - {does: [open, notify]}
      - {at: 25m, does: [resolve, notify]}

  - name: a prediction is no failure of a fan
    rule: fan-failed
    events:
      - {event: sensor.failed, reason: predicted}
    ignore: fan-or-supply-failing
    expect: []

  - name: a supply that loses its input is told
    rule: power-supply-failed
    events:
      - {event: sensor.failed, reason: input_lost, component: {kind: power supply, name: PS2}}
      - {at: 1h, event: sensor.recovered, component: {kind: power supply, name: PS2}}
    expect:
      - {does: [open, notify], message: power supply PS2 has lost its input power}
      - {at: 70m, does: [resolve, notify]}

  - name: a fan is no supply
    rule: power-supply-failed
    events:
      - {event: sensor.failed, reason: failure}
    ignore: fan-failed
    expect: []

  - name: a supply that is predicted to fail is told
    rule: fan-or-supply-failing
    events:
      - {event: sensor.failed, reason: predicted, component: {kind: power supply, name: PS2}}
      - {at: 1h, event: sensor.recovered, component: {kind: power supply, name: PS2}}
    expect:
      - {does: [open, notify], message: power supply PS2 is predicted to fail}
      - {at: 1h, does: [resolve, notify]}

  - name: a supply that has failed is no prediction
    rule: fan-or-supply-failing
    events:
      - {event: sensor.failed, reason: failure, component: {kind: power supply, name: PS2}}
    ignore: power-supply-failed
    expect: []

  - name: lost redundancy is told
    rule: redundancy-lost
    events:
      - {event: sensor.failed, reason: redundancy_lost, component: {kind: fan, name: Redundancy}}
    expect:
      - {does: [open, notify], message: redundancy is lost}

  - name: a failed fan alone is no loss of redundancy
    rule: redundancy-lost
    events:
      - {event: sensor.failed, reason: too_slow}
    ignore: fan-failed
    expect: []
