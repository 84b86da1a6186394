# An image that holds only the single file. After `make binary`:
#
#   docker build -f binary/Dockerfile -t tfinit:0.2.0 dist
FROM scratch
ARG TARGETARCH
COPY --chmod=755 tfinit-linux-${TARGETARCH} /tfinit
COPY CONTENTS NOTICES /
USER 65532
ENTRYPOINT ["/tfinit"]
