tests:
  - name: one uncorrected error cordons until five minutes after a reboot
    rule: uncorrected-ecc
    events:
      - {event: ecc.errors, kind: uncorrected, owners: [user-1]}
      - {at: 1d, event: node.rebooted}
    expect:
      - {does: [open, cordon, notify, {notify: owner}]}
      - {at: 1d5m, does: [resolve, release, notify]}

  - name: a reset of that GPU ends it too, and one of another GPU does not
    rule: uncorrected-ecc
    events:
      - {event: ecc.errors, kind: uncorrected, gpu: 2}
      - {at: 1h, event: device.reset, gpu: 0}
      - {at: 2h, event: device.reset, gpu: 2}
    expect:
      - {does: [open, cordon, notify]}
      - {at: 2h5m, does: [resolve, release, notify]}

  - name: contained errors that keep coming cordon
    rule: repeated-contained-ecc
    events:
      - {event: ecc.errors, kind: uncorrected, contained: true}
      - {at: 1h, event: ecc.errors, kind: uncorrected, contained: true}
      - {at: 1h1m, event: ecc.errors, kind: uncorrected, contained: true}
      - {at: 1h2m, event: ecc.errors, kind: uncorrected, contained: true}
      - {at: 2h, event: ecc.errors, kind: uncorrected, contained: true}
      - {at: 3h, event: device.reset}
    expect:
      - {at: 2h, does: [open, cordon, notify]}
      - {at: 3h5m, does: [resolve, release, notify]}

  - name: one contained error that is counted in four steps costs no node
    rule: repeated-contained-ecc
    events:
      - {event: ecc.errors, kind: uncorrected, contained: true}
      - {at: 1s, event: ecc.errors, kind: uncorrected, contained: true}
      - {at: 2s, event: ecc.errors, kind: uncorrected, contained: true}
      - {at: 1m, event: ecc.errors, kind: uncorrected, contained: true}
    expect: []

  - name: a person can release the node without waiting
    rule: uncorrected-ecc
    events:
      - {event: ecc.errors, kind: uncorrected}
      - {at: 1h, event: release.requested}
    expect:
      - {does: [open, cordon, notify]}
      - {at: 1h, does: [resolve, release, notify]}

  - name: corrected errors never cordon
    rule: uncorrected-ecc
    events:
      - {event: ecc.errors, kind: corrected, per_minute: 1000000}
    ignore: corrected-ecc-storm
    expect: []

  - name: a storm of corrected errors is told every six hours
    rule: corrected-ecc-storm
    events:
      - {event: ecc.errors, kind: corrected, per_minute: 100}
      - {at: 1m, event: ecc.errors, kind: corrected, per_minute: 9000}
      - {at: 6h, event: ecc.errors, kind: corrected, per_minute: 9000}
    expect:
      - {does: [open, notify, resolve]}
      - {at: 1m, does: [open, resolve]}
      - {at: 6h, does: [open, notify, resolve]}

  - name: a few corrected errors are normal
    rule: corrected-ecc-storm
    events:
      - {event: ecc.errors, kind: corrected, per_minute: 99}
    expect: []

  - name: a failed repair outlasts a reboot, and ends with a new card
    rule: memory-repair-failed
    events:
      - {event: repair.failed}
      - {at: 1h, event: node.rebooted}
      - {at: 3d, event: device.replaced}
    expect:
      - {does: [open, cordon, notify]}
      - {at: 3d, does: [resolve, release, notify]}

  - name: a pending repair has not failed
    rule: memory-repair-failed
    events:
      - {event: repair.pending}
    ignore: memory-repair-pending
    expect: []

  - name: a pending repair is told, and work goes on
    rule: memory-repair-pending
    events:
      - {event: repair.pending}
      - {at: 2d, event: repair.completed}
    expect:
      - {does: [open, notify]}
      - {at: 2d, does: [resolve, notify]}

  - name: a completed repair is no news
    rule: memory-repair-pending
    events:
      - {event: repair.completed}
    expect: []

  - name: a double-bit error is mended by a reset
    rule: uncorrected-ecc
    engine: {remediation: {}}
    events:
      - {event: ecc.errors, kind: uncorrected, gpu: 2}
    expect:
      - {does: [open, cordon, notify, remedy reset_gpu]}

  - name: a card that nvidia-smi cannot reset needs a reboot
    rule: uncorrected-ecc
    engine: {remediation: {}}
    events:
      - {event: ecc.errors, kind: uncorrected, gpu: {index: 2, vendor: amd}}
    expect:
      - {does: [open, cordon, notify, remedy reboot]}

  - name: a failed remap goes to a person, though the error beside it has a remedy
    rule: memory-repair-failed
    engine: {remediation: {}}
    events:
      - {event: repair.failed, kind: row_remap}
      - {event: ecc.errors, kind: uncorrected}
    expect:
      - {does: [open, cordon, notify]}
      - {rule: uncorrected-ecc, does: [open, notify]}
