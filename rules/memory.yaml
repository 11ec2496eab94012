# Memory errors and their repair.
rules:
  - name: uncorrected-ecc
    event: ecc.errors
    when: kind == "uncorrected" && !contained
    severity: critical
    actions: [cordon, notify, {notify: owner}]
    remedy: reset_gpu
    until: {event: [node.rebooted, device.reset], for: 5m}  # Either retires the bad memory.

  # One contained error costs a job, whose owner is notified of its Xid 94; repeated-xid counts those. This rule is for errors
  # that never pause. The counter may rise in several steps for one error, and five events take at least two minutes.
  - name: repeated-contained-ecc
    event: ecc.errors
    when: contained
    count: {at_least: 5, within: 24h}
    severity: critical
    actions: [cordon, notify]
    remedy: reset_gpu
    until: {event: [node.rebooted, device.reset], for: 5m}

  - name: corrected-ecc-storm
    event: ecc.errors
    when: kind == "corrected" && per_minute >= 100
    actions: [notify]
    cooldown: 6h

  - name: memory-repair-failed
    event: repair.failed
    severity: critical
    actions: [cordon, notify]
    remedy: none

  - name: memory-repair-pending
    event: repair.pending
    actions: [notify]  # Work can go on until the next reset.
