"""What devplug reads from the kernel: file events, cgroups and sysfs."""
