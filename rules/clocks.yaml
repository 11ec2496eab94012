# A GPU against its equally busy siblings. The margins have not been measured on a fleet, so these never cordon.
rules:
  # The agent has already watched it for a minute.
  - name: gpu-lagging
    event: clock.lagging
    when: '!configured'
    actions: [notify, {notify: owner}]
    cooldown: 1h

  # Someone may have meant it, so the job's owner is not told.
  - name: gpu-set-slow
    event: clock.lagging
    when: configured
    per: node
    actions: [notify]
    cooldown: 24h

  # The job is not harmed yet. Its owner is told if the GPU goes on to lag.
  - name: gpu-hotter-than-siblings
    event: temperature.diverged
    for: 2m  # Siblings whose jobs began later may still be warming up.
    actions: [notify]
    cooldown: 6h
