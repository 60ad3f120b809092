# Values for the chart: ten containers on each node may have /dev/fuse, as example.com/fuse.
config:
  generic:
    domain: example.com
    devices:
      - name: fuse
        groups: [{count: 10, paths: [{path: /dev/fuse}]}]
