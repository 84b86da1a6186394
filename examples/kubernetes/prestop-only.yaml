# The ENTRYPOINT stays as it is; tfinit only has to be in the image.
# The engine saves and unlocks, but with no tfinit around the next apply, nothing refuses an unsafe retry.
apiVersion: v1
kind: Pod
metadata:
  name: controller
spec:
  terminationGracePeriodSeconds: 120
  shareProcessNamespace: true # lets the proxy's hook see the engines
  containers:
    - name: controller
      image: registry.example.com/controller:1.0.0
      lifecycle:
        preStop:
          exec:
            # The last ten seconds are for the controller, which gets SIGTERM after this returns.
            command: [tfinit, prestop, --grace, 110s]
      resources:
        requests: {cpu: 500m, memory: 1Gi}
    - name: credentials-proxy
      image: registry.example.com/credentials-proxy:1.0.0
      lifecycle:
        preStop:
          exec:
            command: [tfinit, prestop, --wait-only]
      resources:
        requests: {cpu: 10m, memory: 64Mi}
