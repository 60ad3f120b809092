"""What a kubelet can do. No call tells its version, but each names its gRPC library's."""

import re

_FIRST_WITH_CDI = 58  # Kubernetes 1.29 has grpc-go 1.58, and the last patches of 1.28 have 1.56


def takes_cdi_names(user_agent: str) -> bool:
    """An older one drops them in silence, and starts the container without its devices."""
    found = re.match(r"grpc-go/1\.(\d+)", user_agent)
    return not found or int(found[1]) >= _FIRST_WITH_CDI
