boards:
  scratchDir: /var/lib/boards
  reserved: [ttyACM0]
