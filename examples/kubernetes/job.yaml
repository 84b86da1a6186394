# One apply. If the pod is stopped or killed, its replacement goes on only if a retry is safe.
# Otherwise it exits 125, with the resources at risk and the command to run. The volume is how it knows.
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
          image: registry.example.com/tfinit-runner:0.2.0 # built from Dockerfile.runner
          args:
            - sh
            - -ec
            - |
              terraform init -input=false -from-module="$MODULE"
              terraform apply -input=false -auto-approve
          env:
            - {name: MODULE, value: "git::https://git.example.com/infra.git//network"}
            - {name: TFINIT_GRACE, value: 300s}
            # Operations in flight get this long to end. A SIGKILL in that time needs a repair.
            - {name: TFINIT_FINISH, value: 150s}
            - {name: TFINIT_STATE_DIR, value: /var/lib/tfinit}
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
