apply:
  image:
    name: registry.example.com/tfinit-runner:0.1.0 # built from Dockerfile.runner
    entrypoint: [""] # the runner brings its own shell
  resource_group: apply
  variables:
    TFINIT_STATE_DIR: $CI_PROJECT_DIR/.tfinit
  script:
    - terraform init -input=false
    # The docker executor allows 10 s; the shell executor 10m, and -g spares the providers there.
    - tfinit -g --grace 10s --report tfinit.json terraform apply -input=false -auto-approve
  after_script:
    - tfinit recover --grace 4m
  artifacts:
    when: always
    paths: [tfinit.json]
