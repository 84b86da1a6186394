# The least rights for tfinit. Bind them to the runner's service account, in its own namespace:
#   kubectl create rolebinding tfinit-records --role tfinit-records --serviceaccount NAMESPACE:NAME
#
# For --records kubernetes. tofu-controller's runner has these already.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: tfinit-records
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, create, patch, delete]
---
# Optional, with either kind of records: lets tfinit see that another pod's container has ended.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: tfinit-proof
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get]
