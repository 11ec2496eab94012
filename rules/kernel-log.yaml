# Faults from the kernel log. `cordon` and `category` are the catalog's verdict on each line, so no list of
# codes is needed here. `first` distinguishes a new occurrence from a count of its repeats.
# `device.reset` does not end a fault whose event says `recovery: reboot_node`, and its remedy is then a reboot.
rules:
  - name: fatal-xid
    event: xid.logged
    when: cordon == "yes" && code != 154
    severity: critical
    actions: [cordon, notify, {notify: owner}]
    remedy: reset_gpu
    until: {event: [node.rebooted, device.reset], for: 5m}

  - name: xid-asks-for-recovery
    event: xid.logged
    when: cordon == "yes" && code == 154
    per: node
    severity: critical
    actions: [cordon, notify]
    remedy: reset_gpu
    until: {event: [node.rebooted, device.reset, recovery.completed], for: 5m}

  - name: repeated-xid
    event: xid.logged
    when: cordon == "on_repeat" && first
    count: {at_least: 3, within: 24h}
    severity: critical
    actions: [cordon, notify]
    remedy: reset_gpu
    until: {event: [node.rebooted, device.reset], for: 5m}

  # Never a cordon, however often: one crash-looping job would empty the cluster.
  - name: application-xid
    event: xid.logged
    when: category == "application"
    severity: info
    actions: [{notify: owner}]

  - name: other-xid
    event: xid.logged
    when: cordon != "yes" && category in ["hardware", "ambiguous"]
    actions: [notify, {notify: owner}]
    cooldown: 1h

  - name: fatal-sxid
    event: sxid.logged
    when: cordon == "yes"
    per: node
    severity: critical
    actions: [cordon, notify]
    remedy: reboot
    until: {event: node.rebooted, for: 5m}

  - name: other-sxid
    event: sxid.logged
    when: cordon != "yes" && category != "informational" && first
    actions: [notify]
    cooldown: 6h

  - name: gpu-fell-off-the-bus
    event: dropout.logged
    when: cordon == "yes"
    severity: critical
    actions: [cordon, notify, {notify: owner}]
    remedy: reboot
    until: {event: node.rebooted, for: 5m}

  # A bad driver update logs this on every node. A GPU that stays down is cordoned as device.lost.
  - name: gpu-failed-to-start
    event: init.failed
    when: first
    actions: [notify]
    cooldown: 1h

  - name: amd-uncorrected-error
    event: ras.logged
    when: level == "uncorrected"
    severity: critical
    actions: [cordon, notify, {notify: owner}]
    remedy: reboot
    until: {event: [node.rebooted, device.reset], for: 5m}  # The driver often resets the GPU by itself.

  - name: amd-deferred-errors
    event: ras.logged
    when: level == "deferred" && first
    count: {at_least: 3, within: 24h}
    actions: [cordon, notify]
    remedy: reboot
    until: {event: node.rebooted, for: 5m}

  - name: amd-reset-failed
    event: reset.logged
    when: level == "failed"
    severity: critical
    actions: [cordon, notify]
    remedy: reboot
    until: {event: node.rebooted, for: 5m}

  - name: amd-reset
    event: reset.logged
    when: level == "begun" && first
    actions: [notify, {notify: owner}]  # The driver usually recovers by itself.
    cooldown: 1h

  # The driver logged this without an Xid, and NVIDIA's does not say which GPU.
  - name: driver-asks-for-reset
    event: reset.logged
    when: level == "needed" && first
    actions: [notify]
    cooldown: 6h

  - name: driver-asks-for-reboot
    event: reset.logged
    when: level == "reboot_needed"
    per: node
    severity: critical
    actions: [cordon, notify]
    remedy: reboot
    until: {event: node.rebooted, for: 5m}

  - name: pcie-fatal-error
    event: aer.logged
    when: level == "fatal"
    severity: critical
    actions: [cordon, notify]
    remedy: reboot
    until: {event: node.rebooted, for: 5m}

  - name: pcie-error
    event: aer.logged
    when: level == "nonfatal" && first
    actions: [notify]
    cooldown: 6h
