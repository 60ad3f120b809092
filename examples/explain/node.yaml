numaNodes: [0, 1]
policy: restricted
resources:
  example.com/gpu:
    - {id: gpu0, numa: [0]}
    - {id: gpu1, numa: [0], healthy: false}
    - {id: gpu2, numa: [1]}
    - {id: gpu3, numa: [1]}
    - {id: gpu4, numa: [1], owner: pod default/notebook}
  cpu:
    - {id: system, numa: [0], count: 2, owner: reserved}
    - {id: left, numa: [0], count: 30}
    - {id: right, numa: [1], count: 32}
