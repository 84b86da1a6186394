# The runner's template has no command and no preStop field, so tfinit is the image's ENTRYPOINT.
# The runner never exits on SIGTERM: tfinit stops the engine, and kills the runner near the
# end of the grace period.
apiVersion: infra.contrib.fluxcd.io/v1alpha2
kind: Terraform
metadata:
  name: network
  namespace: flux-system
spec:
  interval: 10m
  approvePlan: auto
  path: ./network
  sourceRef: {kind: GitRepository, name: infra}
  runnerTerminationGracePeriodSeconds: 120
  alwaysCleanupRunnerPod: false # or the controller deletes the pod with 1 s of grace after each run
  runnerPodTemplate:
    spec:
      image: registry.example.com/tf-runner-tfinit:0.2.0 # see ../images/Dockerfile.tofu-controller
      env:
        - {name: TFINIT_GRACE, value: 120s}
        - {name: TFINIT_FINISH, value: 60s} # for operations in flight
        - {name: TFINIT_RECORDS, value: kubernetes} # so that the next pod can release a killed one's lock
      resources:
        requests: {cpu: 500m, memory: 1Gi}
