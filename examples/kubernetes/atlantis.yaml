# A stock Atlantis, which gets tfinit from an init container.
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
      initContainers:
        - name: tfinit
          image: registry.example.com/tfinit:0.2.0 # built from binary/Dockerfile
          command: [/tfinit, --install, /tools]
          volumeMounts:
            - {name: tools, mountPath: /tools}
      containers:
        - name: atlantis
          image: registry.example.com/runatlantis/atlantis # the stock image, at your version
          command: [/tools/tfinit, --forward-first, --grace, 900s, --state-dir, /atlantis/tfinit, --, docker-entrypoint.sh]
          args: [server, --data-dir, /atlantis]
          env:
            - {name: ATLANTIS_PORT, value: "4141"} # or a Service named atlantis would set it to a URL
            - {name: TFINIT_FINISH, value: 5m} # for operations that are in flight when the drain ends
          envFrom:
            - secretRef: {name: atlantis}
          ports:
            - containerPort: 4141
          resources:
            requests: {cpu: "1", memory: 2Gi}
          volumeMounts:
            - {name: data, mountPath: /atlantis}
            - {name: tools, mountPath: /tools, readOnly: true}
      volumes:
        - {name: tools, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 20Gi
