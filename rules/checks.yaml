# The commands in agent.checks.
rules:
  - name: check-critical
    event: check.failed
    when: status == "critical"
    severity: critical
    actions: [cordon, notify]  # No remedy, since a check may be about anything.
    until: {for: 5m}

  # `unknown` means that the check is broken, not the node.
  - name: check-warning
    event: check.failed
    when: status != "critical"
    actions: [notify]
    cooldown: 1h
