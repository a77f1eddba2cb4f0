"""Does the I/O on a resource's children: it writes its Kubernetes objects and calls its pods."""
