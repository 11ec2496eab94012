# PCIe, NVLink and the NVSwitch fabric. The agent has already waited for links to train.
rules:
  - name: pcie-narrow
    event: pcie.narrowed
    actions: [cordon, notify]  # One slow GPU holds up every rank of a job.
    remedy: reset_gpu
    until: {for: 10m}

  - name: pcie-uneven
    event: pcie.uneven
    per: node
    actions: [notify]  # The machine may be built that way.

  - name: pcie-replays
    event: pcie.replays
    when: per_minute >= 100
    actions: [notify]
    cooldown: 6h

  - name: nvlink-down
    event: nvlink.down
    per: node  # A link has two ends.
    severity: critical
    actions: [cordon, notify, {notify: owner}]
    remedy: reset_gpu
    until: {for: 10m}

  - name: nvlink-errors
    event: nvlink.errors
    when: kind == "failed_recovery" || per_minute >= 100
    actions: [notify]
    cooldown: 6h

  - name: fabric-failed
    event: fabric.unhealthy
    when: reason in ["failed", "misconfigured"]
    for: 2m
    per: node
    severity: critical
    actions: [cordon, notify]
    remedy: reboot
    until: {for: 15m}  # Outlasts the wait of the next rule, in case a restart leaves the GPU joining.

  # Until a GPU has joined, CUDA fails with error 802.
  - name: fabric-never-joined
    event: fabric.unhealthy
    when: reason in ["not_started", "in_progress"] && blocks_jobs
    for: 10m  # Longer than a restart of Fabric Manager.
    per: node
    severity: critical
    actions: [cordon, notify]
    remedy: reboot
    until: {for: 5m}

  - name: fabric-unhealthy
    event: fabric.unhealthy
    when: '!(reason in ["failed", "misconfigured"])'
    for: 5m  # Fabric Manager may be restarting.
    per: node
    actions: [notify]
    cooldown: 1h
