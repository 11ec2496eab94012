# The agent, on every GPU node. Apply deploy/rbac.yaml first, for the namespace. See docs/how-to/install.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpu-watchdog-agent
  namespace: gpu-watchdog
data:
  config.yaml: |
    state_dir: /var/lib/gpu-watchdog
    bus:
      url: tls://nats.example.com:4222
      tls: {ca_file: /etc/nats-ca/ca.crt}
      password_file: /etc/nats-login/password
    agent:
      host_root: /host
      # What a node may do to itself when the engine asks. Raise the memory limit below too.
      # remedies:
      #   # The `utility` capability below brings nvidia-smi, and a privileged container may write to /sys.
      #   reset_gpu: {}
      #   # With hostPID, process 1 is the host's init, so this runs the host's own systemctl.
      #   reboot: {argv: [nsenter, --target, "1", --mount, --, systemctl, reboot]}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpu-watchdog-agent
  namespace: gpu-watchdog
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gpu-watchdog, app.kubernetes.io/component: agent}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpu-watchdog, app.kubernetes.io/component: agent}
    spec:
      nodeSelector: {nvidia.com/gpu.present: "true"}
      # It must stay on a node that is tainted for a fault, or nobody sees the recovery.
      tolerations: [{operator: Exists}]
      priorityClassName: system-node-critical
      runtimeClassName: nvidia
      # NVML and the kernel name processes by the host's ids.
      hostPID: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: agent
          image: gpu-watchdog:0.1.0
          args: [agent]
          env:
            - {name: GPU_WATCHDOG_CONFIG, value: /etc/gpu-watchdog/config.yaml}
            - name: GPU_WATCHDOG_AGENT__NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: GPU_WATCHDOG_BUS__USER, value: "node-$(GPU_WATCHDOG_AGENT__NODE)"}
            # Every GPU, without taking one from the jobs.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            # `compute` brings libcuda, which tells whether jobs can start.
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
          # Kubernetes has no narrower way to grant a device such as /dev/kmsg or /dev/ipmi0.
          securityContext: {privileged: true, runAsUser: 0, runAsGroup: 0, readOnlyRootFilesystem: true}
          resources:
            requests: {cpu: 20m, memory: 128Mi}
            # The self-test starts a CUDA process for each GPU. With remedies, allow about 512Mi more for each.
            limits: {memory: 512Mi}
          volumeMounts:
            - {name: config, mountPath: /etc/gpu-watchdog, readOnly: true}
            - {name: nats-ca, mountPath: /etc/nats-ca, readOnly: true}
            - {name: nats-login, mountPath: /etc/nats-login, readOnly: true}
            - {name: state, mountPath: /var/lib/gpu-watchdog}
            - {name: kmsg, mountPath: /dev/kmsg, readOnly: true}
            - {name: proc, mountPath: /host/proc, readOnly: true}
            - {name: sys, mountPath: /host/sys, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: gpu-watchdog-agent}}
        - {name: nats-ca, configMap: {name: nats-ca}}
        # On the node, since a Secret would give every node the passwords of all.
        - {name: nats-login, hostPath: {path: /etc/gpu-watchdog/nats, type: Directory}}
        # The outbox must outlive the pod.
        - {name: state, hostPath: {path: /var/lib/gpu-watchdog, type: DirectoryOrCreate}}
        - {name: kmsg, hostPath: {path: /dev/kmsg, type: CharDevice}}
        - {name: proc, hostPath: {path: /proc, type: Directory}}
        - {name: sys, hostPath: {path: /sys, type: Directory}}
        - {name: tmp, emptyDir: {}}
