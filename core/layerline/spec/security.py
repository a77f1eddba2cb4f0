"""`spec.security`: keys, certificates and the NetworkPolicy."""

from pydantic import Field

from layerline.spec.common import Section
from layerline.spec.model import SecretKey, SecretName


class NetworkPolicy(Section):
    """The settings of the NetworkPolicy that the operator makes."""

    enabled: bool = True
    """Whether a NetworkPolicy closes the ports that the pods use among themselves to all other pods. Defaults
    to true."""
    admit_all_clients: bool = True
    """Whether the policy lets anyone reach the HTTP API. If it does not, name the clients in a policy of your
    own. Defaults to true."""


class Security(Section):
    """The API's keys, the rotation of certificates, and the NetworkPolicy."""

    api_keys_secret_ref: SecretName | None = None
    """A Secret with the API keys that clients may send, one on each line of its entries. If it is unset, the
    API needs no key."""
    state_key_secret_ref: SecretKey | None = None
    """The key for the routes that export and import saved conversations. If it is unset, those routes are
    off."""
    rotation_days: int = Field(90, ge=1, le=180)
    """How many days pass before the pods' certificates and their authority are replaced. Defaults to 90."""
    rotation: int = Field(0, ge=0)
    """Change this number to have the certificates replaced now."""
    network_policy: NetworkPolicy = NetworkPolicy()
    """Who may connect to the pods."""
