"""The kubelet's protocols and the gRPC plumbing. `make proto` regenerates the *_pb2 files."""
