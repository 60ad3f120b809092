generic:
  domain: example.com
  devices:
    # Each FTDI stick is a device, and its tty is /dev/modem in the container.
    - name: modem
      groups:
        - usb:
            - vendor: 0403
              product: 6001
              nodes: [{subsystem: tty, mountPath: /dev/modem}]
    # Ten containers at a time may use FUSE.
    - name: fuse
      groups:
        - count: 10
          paths: [{path: /dev/fuse}]
