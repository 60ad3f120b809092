# Three containers, each with a board of its own. See docs/docker.md.
services:
  worker:
    image: ${IMAGE:-busybox}
    command: [sleep, "3600"]
    network_mode: none
    runtime: devplug
    environment:
      DEVPLUG_REQUEST: example.com/board=1
    deploy:
      replicas: 3
