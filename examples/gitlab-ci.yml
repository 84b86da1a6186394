apply:
  image:
    name: registry.example.com/tfinit-runner:0.2.0 # built from Dockerfile.runner
    entrypoint: [""] # the runner brings its own shell
  resource_group: apply
  timeout: 1h
  variables:
    # At the job's own timeout GitLab skips after_script and the artifacts, so end the script sooner.
    RUNNER_SCRIPT_TIMEOUT: 50m
    RUNNER_AFTER_SCRIPT_TIMEOUT: 5m
    TFINIT_STATE_DIR: $CI_PROJECT_DIR/.tfinit
  script:
    - terraform init -input=false
    # The docker executor allows 10 s; the shell executor 10m, and -g spares the providers there.
    - tfinit -g --grace 10s --report tfinit.json terraform apply -input=false -auto-approve
  after_script:
    # The docker executor runs this in a new container, once the first is gone. Nothing in here can
    # prove that, so say it.
    - tfinit recover --grace 4m --assume-dead-after 5s
  artifacts:
    when: always
    access: developer # a state that could not be uploaded holds secrets
    expire_in: 3 days
    paths: [tfinit.json, .tfinit/rescued/, .tfinit/imports/]
