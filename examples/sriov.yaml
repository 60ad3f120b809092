sriov:
  resourcePrefix: example.com
  resourceList:
    # Kernel VFs; a pod's come from as few PFs as possible.
    - resourceName: vfs
      allocationPolicy: packed
      selectors: {vendors: [8086], drivers: [igbvf, iavf]}
    # VFs for DPDK; a pod's come from as many PFs as possible.
    - resourceName: dpdk
      allocationPolicy: spread
      selectors: {vendors: [8086], drivers: [vfio-pci]}
    # NVMe controllers, for passing through to virtual machines.
    - resourceName: nvme
      deviceType: accelerator
      pciClasses: [0108]
      selectors: {drivers: [vfio-pci]}
