# Atlantis drains by itself but never interrupts an engine. With --forward-first an apply that can
# finish does, and one that cannot is interrupted in time.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: atlantis
spec:
  serviceName: atlantis
  selector:
    matchLabels: {app: atlantis}
  template:
    metadata:
      labels: {app: atlantis}
    spec:
      terminationGracePeriodSeconds: 900
      securityContext:
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: atlantis
          image: registry.example.com/atlantis-tfinit:0.1.0 # see ../images/Dockerfile.alpine
          command: [tfinit, --forward-first, --grace, 900s, --state-dir, /atlantis/tfinit, --]
          args: [atlantis, server, --data-dir, /atlantis]
          envFrom:
            - secretRef: {name: atlantis}
          ports:
            - containerPort: 4141
          resources:
            requests: {cpu: "1", memory: 2Gi}
          volumeMounts:
            - {name: data, mountPath: /atlantis}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 20Gi
