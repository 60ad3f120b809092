"""A throwaway single-node Kubernetes for end-to-end tests; see docs/real-node.md.

`outside` installs the tools, makes the cgroups and enters the namespaces. `inside` runs there:
it isolates the file system, starts the daemons and runs the command.
"""
