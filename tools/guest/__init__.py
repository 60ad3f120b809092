"""An emulated machine with SR-IOV, USB and vDPA hardware; see docs/emulated-host.md.

`outside` fetches the packages, starts QEMU and serves the guest. `inside` runs in the guest: it
sets the hardware up, then runs the command or takes the snapshot. They talk over a `Channel`.
"""
