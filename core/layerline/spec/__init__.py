"""What a user writes in an InferenceCluster. The CRD is generated from it, with the fields' docstrings.

Defaults live here and not in the CRD, where they would be stored for good. Each CEL rule has a validator
beside it, for manifests that are read without an API server.
"""
