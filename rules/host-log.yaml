# Faults from the kernel log that are not a GPU's: RDMA cards, and the host's memory.
rules:
  # The port's state decides cordons. This stays open for longer than port-down waits, so that the two are one fault.
  - name: port-driver-error
    event: port.logged
    actions: [notify]
    until: {for: 10m}
    cooldown: 1h

  # The kernel retires the page after one error. Another means that the module is failing.
  - name: repeated-host-memory-errors
    event: mce.logged
    when: cordon == "on_repeat" && first
    count: {at_least: 2, within: 24h}
    severity: critical
    actions: [cordon, notify]
    message: "has had more than one uncorrected error in the host's memory within a day"
    remedy: reboot
    until: {event: node.rebooted, for: 5m}

  - name: host-memory-error
    event: mce.logged
    when: first
    actions: [notify]
    cooldown: 6h
