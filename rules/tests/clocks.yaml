tests:
  - name: a slow GPU is told to the operators and the job's owner, and never cordons
    rule: gpu-lagging
    events:
      - {event: clock.lagging, clock_mhz: 396, siblings_mhz: 1980, reason: none, owners: [user-1]}
      - {at: 5h, event: clock.recovered}
    expect:
      - {does: [open, notify, {notify: owner}], message: "396 MHz, and its siblings at 1,980: the driver gives no reason"}
      - {at: 5h, does: [resolve, notify]}

  - name: a setting is no fault
    rule: gpu-lagging
    events:
      - {event: clock.lagging, reason: clock_setting, configured: true, owners: [user-1]}
    ignore: gpu-set-slow
    expect: []

  - name: GPUs that are set slower are one message, to the operators alone
    rule: gpu-set-slow
    events:
      - {event: clock.lagging, gpu: 0, reason: power_limit, configured: true, owners: [user-1]}
      - {event: clock.lagging, gpu: 1, reason: power_limit, configured: true, owners: [user-1]}
    expect:
      - {does: [open, notify], message: power limit}

  - name: the power brake is no setting
    rule: gpu-set-slow
    events:
      - {event: clock.lagging, reason: power_brake}
    ignore: gpu-lagging
    expect: []

  - name: a GPU that stays hotter than its siblings is told to the operators
    rule: gpu-hotter-than-siblings
    events:
      - {event: temperature.diverged, celsius: 80, siblings_celsius: 55, power_watts: 650, owners: [user-1]}
      - {at: 1h, event: temperature.converged}
    expect:
      - {at: 2m, does: [open, notify], message: 80 °C}
      - {at: 1h, does: [resolve, notify]}

  - name: one whose siblings catch up is not
    rule: gpu-hotter-than-siblings
    events:
      - {event: temperature.diverged}
      - {at: 90s, event: temperature.converged}
    expect: []
