"""The machine: sysfs, netlink, file events, cgroups, and files that other programs read."""
