# The rights that the engine needs, and no more. Apply with: kubectl apply -f deploy/rbac.yaml
apiVersion: v1
kind: Namespace
metadata:
  name: gpu-watchdog
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpu-watchdog
  namespace: gpu-watchdog
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpu-watchdog
rules:
  # Cordon, taint and label; pausing the GPU Operator's operands; following what each node advertises.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch]
  # The node condition. Not needed with `condition: false`.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  # Finding the pods to drain, and their owners; following which GPUs they hold.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # Draining.
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  # The owner annotation of a pod's namespace.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpu-watchdog
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpu-watchdog}
subjects:
  - {kind: ServiceAccount, name: gpu-watchdog, namespace: gpu-watchdog}
---
# Events about nodes live in the default namespace. Not needed with `events: false`.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpu-watchdog
  namespace: default
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpu-watchdog
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpu-watchdog}
subjects:
  - {kind: ServiceAccount, name: gpu-watchdog, namespace: gpu-watchdog}
