# The watchdog's own problems. These apply even beside rules of your own, except for the events that
# your rules match. To turn one off, give its name and `enabled: false` in engine.extra_rules.
rules:
  - name: node-silent
    event: node.silent
    actions: [notify]  # Silence says nothing about the GPUs.
    cooldown: 1h

  - name: node-unwatched
    event: node.unwatched
    actions: [notify]

  - name: node-duplicated
    event: node.duplicated
    severity: critical
    actions: [notify]

  - name: node-flooding
    event: node.flooding
    actions: [notify]
    cooldown: 1h

  - name: budget-exhausted
    event: budget.exhausted
    when: "!moot"
    severity: critical
    actions: [notify]
    until: {for: 1m}  # The GPU of a node that waits may be flapping.

  - name: action-failed
    event: action.failed
    per: node
    severity: critical
    actions: [notify]
    cooldown: 10m

  - name: cordon-orphaned
    event: cordon.orphaned
    actions: [notify]

  - name: rule-failed
    event: rule.failed
    actions: [notify]

  - name: remediation-stopped
    event: remediation.stopped
    severity: critical
    actions: [notify]
