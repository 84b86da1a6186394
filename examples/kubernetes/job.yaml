# One apply. If the pod is killed, its replacement goes on only if no resource is at risk.
# Otherwise it names them and fails; check them, run `tfinit recover --accept RUN`, and start again.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tfinit-state
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 1Gi
---
apiVersion: batch/v1
kind: Job
metadata:
  name: apply
spec:
  backoffLimit: 1
  podReplacementPolicy: Failed # start the next pod only once this one is gone
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 300
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: terraform
          image: registry.example.com/tfinit-runner:0.1.0 # built from Dockerfile.runner
          args:
            - sh
            - -ec
            - |
              # A graceful stop can cut off a create too. That leaves a warning, and no lock.
              [ "$(tfinit status)" = "No recorded runs." ] || { tfinit status; exit 1; }
              terraform init -input=false -from-module="$MODULE"
              terraform apply -input=false -auto-approve
          env:
            - {name: MODULE, value: "git::https://git.example.com/infra.git//network"}
            - {name: TFINIT_GRACE, value: 300s}
            - {name: TFINIT_STATE_DIR, value: /var/lib/tfinit}
            - {name: TFINIT_SHIELD, value: "true"}
            - {name: TFINIT_UNLOCK, value: safe}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/tfinit}
            - {name: workspace, mountPath: /workspace}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: state
          persistentVolumeClaim: {claimName: tfinit-state}
        - {name: workspace, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
