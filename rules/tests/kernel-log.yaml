# An event's `cordon` and `category` come from the catalog, by its code or level, as they do on a node.
tests:
  - name: a fatal Xid cordons until five minutes after a reboot
    rule: fatal-xid
    events:
      - {event: xid.logged, code: 79, owners: [user-1]}
      - {at: 10s, event: xid.logged, code: 79, first: false, count: 500}
      - {at: 1h, event: agent.started}
      - {at: 2h, event: node.rebooted}
    expect:
      - {does: [open, cordon, notify, {notify: owner}], message: Xid 79}
      - {at: 2h5m, does: [resolve, release, notify]}

  - name: a reset of that GPU, and of no other, ends a fatal Xid
    rule: fatal-xid
    events:
      - {event: xid.logged, code: 48}
      - {at: 1h, event: device.reset, gpu: 1}
      - {at: 2h, event: device.reset}
    expect:
      - {does: [open, cordon, notify]}
      - {at: 2h5m, does: [resolve, release, notify]}

  - name: a reset does not end an Xid that needs a reboot
    rule: fatal-xid
    events:
      - {event: xid.logged, code: 48}
      - {at: 1m, event: xid.logged, code: 79}
      - {at: 1h, event: device.reset}
      - {at: 2h, event: node.rebooted}
    expect:
      - {does: [open, cordon, notify]}
      - {at: 2h5m, does: [resolve, release, notify]}

  - name: informational Xids are not told
    rule: fatal-xid
    events:
      - {event: xid.logged, code: 45}
      - {event: xid.logged, code: 63}
    expect: []

  - name: a reset is enough when the driver asked for one
    rule: xid-asks-for-recovery
    events:
      - {event: xid.logged, code: 154, cordon: "yes"}
      - {at: 1h, event: recovery.completed}
    expect:
      - {does: [open, cordon, notify]}
      - {at: 1h5m, does: [resolve, release, notify]}

  - name: a reset that the agent notices ends the request too
    rule: xid-asks-for-recovery
    events:
      - {event: xid.logged, code: 154, cordon: "yes", recovery: reset_gpu}
      - {at: 1h, event: device.reset}
    expect:
      - {does: [open, cordon, notify]}
      - {at: 1h5m, does: [resolve, release, notify]}

  - name: a reset is not enough when the driver asked for a reboot
    rule: xid-asks-for-recovery
    events:
      - {event: xid.logged, code: 154, cordon: "yes", recovery: reboot_node}
      - {at: 1h, event: device.reset}
      - {at: 2h, event: node.rebooted}
    expect:
      - {does: [open, cordon, notify]}
      - {at: 2h5m, does: [resolve, release, notify]}

  - name: the Xid that withdraws the request is no fault
    rule: xid-asks-for-recovery
    events:
      - {event: xid.logged, code: 154, cordon: "no", category: informational}
    expect: []

  - name: the third contained error in a day cordons
    rule: repeated-xid
    events:
      - {event: xid.logged, code: 94}
      - {at: 10h, event: xid.logged, code: 94}
      - {at: 23h, event: xid.logged, code: 94}
      - {at: 30h, event: node.rebooted}
    ignore: other-xid
    expect:
      - {at: 23h, does: [open, cordon, notify]}
      - {at: 30h5m, does: [resolve, release, notify]}

  - name: a reset ends the cordon for repeated Xids
    rule: repeated-xid
    events:
      - {event: xid.logged, code: 94}
      - {at: 1h, event: xid.logged, code: 94}
      - {at: 2h, event: xid.logged, code: 94}
      - {at: 3h, event: device.reset}
    ignore: other-xid
    expect:
      - {at: 2h, does: [open, cordon, notify]}
      - {at: 3h5m, does: [resolve, release, notify]}

  - name: corrected errors and pending repairs never cordon
    rule: repeated-xid
    events:
      - {event: xid.logged, code: 92}
      - {at: 1h, event: xid.logged, code: 92}
      - {at: 2h, event: xid.logged, code: 92}
      - {at: 3h, event: xid.logged, code: 156}
    ignore: other-xid
    expect: []

  - name: follow-ups, other GPUs and the day before do not count
    rule: repeated-xid
    events:
      - {event: xid.logged, code: 94}
      - {at: 10s, event: xid.logged, code: 94, first: false}
      - {at: 70s, event: xid.logged, code: 94, first: false}
      - {at: 1h, event: xid.logged, code: 94, gpu: 1}
      - {at: 10h, event: xid.logged, code: 94}
      - {at: 25h, event: xid.logged, code: 94}
    ignore: other-xid
    expect: []

  - name: a job that keeps faulting is told once, and costs no node
    rule: application-xid
    events:
      - {event: xid.logged, code: 31, owners: [user-1]}
      - {at: 2m, event: xid.logged, code: 31, owners: [user-1]}
      - {at: 4m, event: xid.logged, code: 31, owners: [user-1]}
    expect:
      - {does: [open, {notify: owner}, resolve]}
      - {at: 2m, does: [open, resolve]}
      - {at: 4m, does: [open, resolve]}

  - name: a hardware Xid is not blamed on the job
    rule: application-xid
    events:
      - {event: xid.logged, code: 48}
    expect:
      - {rule: fatal-xid, does: [open, cordon, notify]}

  - name: an unlisted Xid is told once an hour
    rule: other-xid
    events:
      - {event: xid.logged, code: 999, owners: [user-1]}
      - {at: 30m, event: xid.logged, code: 999}
      - {at: 1h, event: xid.logged, code: 999}
    expect:
      - {does: [open, notify, {notify: owner}, resolve]}
      - {at: 30m, does: [open, resolve]}
      - {at: 1h, does: [open, notify, resolve]}

  - name: a fatal Xid is not told twice
    rule: other-xid
    events:
      - {event: xid.logged, code: 119}
    expect:
      - {rule: fatal-xid, does: [open, cordon, notify]}

  - name: a fatal switch error cordons until a reboot
    rule: fatal-sxid
    events:
      - {event: sxid.logged, code: 20034}
      - {at: 30m, event: device.reset}
      - {at: 1h, event: node.rebooted}
    expect:
      - {does: [open, cordon, notify]}
      - {at: 1h5m, does: [resolve, release, notify]}

  - name: an unlisted switch error does not cordon
    rule: fatal-sxid
    events:
      - {event: sxid.logged, code: 99999}
    expect:
      - {rule: other-sxid, does: [open, notify, resolve]}

  - name: other switch errors are told every six hours
    rule: other-sxid
    events:
      - {event: sxid.logged, code: 99999}
      - {at: 5h, event: sxid.logged, code: 99999}
      - {at: 6h, event: sxid.logged, code: 99999}
    expect:
      - {does: [open, notify, resolve]}
      - {at: 5h, does: [open, resolve]}
      - {at: 6h, does: [open, notify, resolve]}

  - name: informational switch errors and follow-ups are not told
    rule: other-sxid
    events:
      - {event: sxid.logged, code: 99999, category: informational}
      - {event: sxid.logged, code: 99999, first: false}
    expect: []

  - name: a GPU that fell off the bus cordons until a reboot
    rule: gpu-fell-off-the-bus
    events:
      - {event: dropout.logged, owners: [user-1]}
      - {at: 1h, event: node.rebooted}
    expect:
      - {does: [open, cordon, notify, {notify: owner}]}
      - {at: 1h5m, does: [resolve, release, notify]}

  - name: with an Xid it is another rule's
    rule: gpu-fell-off-the-bus
    events:
      - {event: xid.logged, code: 79}
    expect:
      - {rule: fatal-xid, does: [open, cordon, notify]}

  - name: the end of a message, with no address, is too little to act on
    rule: gpu-fell-off-the-bus
    events:
      - {event: dropout.logged, gpu: none}
    expect: []

  - name: a GPU that cannot start is told once an hour, and does not cordon
    rule: gpu-failed-to-start
    events:
      - {event: init.failed}
      - {at: 30m, event: init.failed}
    expect:
      - {does: [open, notify, resolve]}
      - {at: 30m, does: [open, resolve]}

  - name: a count of further attempts is not told
    rule: gpu-failed-to-start
    events:
      - {event: init.failed, first: false}
    expect: []

  - name: an uncorrected AMD error cordons until a reboot
    rule: amd-uncorrected-error
    events:
      - {event: ras.logged, level: uncorrected, gpu: {vendor: amd}, owners: [user-1]}
      - {at: 1h, event: node.rebooted}
    expect:
      - {does: [open, cordon, notify, {notify: owner}]}
      - {at: 1h5m, does: [resolve, release, notify]}

  - name: a reset of that GPU ends it too
    rule: amd-uncorrected-error
    events:
      - {event: ras.logged, level: uncorrected, gpu: {vendor: amd}}
      - {at: 1m, event: device.reset, gpu: {vendor: amd}}
    expect:
      - {does: [open, cordon, notify]}
      - {at: 6m, does: [resolve, release, notify]}

  - name: a corrected AMD error is not told
    rule: amd-uncorrected-error
    events:
      - {event: ras.logged, level: corrected, gpu: {vendor: amd}}
    expect: []

  - name: the third deferred error in a day cordons
    rule: amd-deferred-errors
    events:
      - {event: ras.logged, level: deferred}
      - {at: 10h, event: ras.logged, level: deferred}
      - {at: 23h, event: ras.logged, level: deferred}
      - {at: 30h, event: node.rebooted}
    expect:
      - {at: 23h, does: [open, cordon, notify]}
      - {at: 30h5m, does: [resolve, release, notify]}

  - name: follow-ups, corrected errors and the day before do not count
    rule: amd-deferred-errors
    events:
      - {event: ras.logged, level: deferred}
      - {at: 10s, event: ras.logged, level: deferred, first: false}
      - {at: 1h, event: ras.logged, level: corrected}
      - {at: 10h, event: ras.logged, level: deferred}
      - {at: 25h, event: ras.logged, level: deferred}
    expect: []

  - name: a failed reset cordons until a reboot
    rule: amd-reset-failed
    events:
      - {event: reset.logged, level: failed}
      - {at: 30m, event: device.reset}
      - {at: 1h, event: node.rebooted}
    expect:
      - {does: [open, cordon, notify]}
      - {at: 1h5m, does: [resolve, release, notify]}

  - name: a reset that works does not cordon
    rule: amd-reset-failed
    events:
      - {event: reset.logged, level: begun}
    ignore: amd-reset
    expect: []

  - name: resets are told once an hour
    rule: amd-reset
    events:
      - {event: reset.logged, level: begun, owners: [user-1]}
      - {at: 30m, event: reset.logged, level: begun}
    expect:
      - {does: [open, notify, {notify: owner}, resolve]}
      - {at: 30m, does: [open, resolve]}

  - name: a count of further resets is not told
    rule: amd-reset
    events:
      - {event: reset.logged, level: begun, first: false}
    expect: []

  - name: a request for a reset without an Xid is told every six hours
    rule: driver-asks-for-reset
    events:
      - {event: reset.logged, level: needed, gpu: none}
      - {at: 5h, event: reset.logged, level: needed, gpu: none}
    expect:
      - {does: [open, notify, resolve]}
      - {at: 5h, does: [open, resolve]}

  - name: a count of further requests is not told
    rule: driver-asks-for-reset
    events:
      - {event: reset.logged, level: needed, gpu: none, first: false}
    expect: []

  - name: a driver that needs a reboot cordons until it has had one
    rule: driver-asks-for-reboot
    events:
      - {event: reset.logged, level: reboot_needed, gpu: none}
      - {at: 30m, event: device.reset}
      - {at: 1h, event: node.rebooted}
    expect:
      - {does: [open, cordon, notify]}
      - {at: 1h5m, does: [resolve, release, notify]}

  - name: a request for a reset alone does not cordon
    rule: driver-asks-for-reboot
    events:
      - {event: reset.logged, level: needed, gpu: none}
    ignore: driver-asks-for-reset
    expect: []

  - name: a fatal PCIe error cordons until a reboot
    rule: pcie-fatal-error
    events:
      - {event: aer.logged, level: fatal}
      - {at: 1h, event: node.rebooted}
    expect:
      - {does: [open, cordon, notify]}
      - {at: 1h5m, does: [resolve, release, notify]}

  - name: a PCIe error that is not fatal does not cordon
    rule: pcie-fatal-error
    events:
      - {event: aer.logged, level: nonfatal}
    ignore: pcie-error
    expect: []

  - name: uncorrected PCIe errors are told every six hours
    rule: pcie-error
    events:
      - {event: aer.logged, level: nonfatal}
      - {at: 5h, event: aer.logged, level: nonfatal}
    expect:
      - {does: [open, notify, resolve]}
      - {at: 5h, does: [open, resolve]}

  - name: corrected PCIe errors and follow-ups are not told
    rule: pcie-error
    events:
      - {event: aer.logged, level: corrected}
      - {event: aer.logged, level: nonfatal, first: false}
    expect: []

  - name: Xid 79 is mended by a reboot, since no reset brings the GPU back
    rule: fatal-xid
    engine: {remediation: {}}
    events:
      - {event: xid.logged, code: 79}
    expect:
      - {does: [open, cordon, notify, remedy reboot]}
