"""Asks one of Docker's credential helpers, such as Docker Desktop's or a cloud's, for a registry's login."""

import subprocess

from pydantic import BaseModel, Field, ValidationError

from layerline.sources.http_client.credentials import forbidden

_NO_LOGIN = b"credentials not found in native keychain"  # Every helper says it in these words.
_IDENTITY_TOKEN = "<token>"
_PATIENCE_SECONDS = 60  # A keychain may ask the user first.


class _Answer(BaseModel):
    """What `docker-credential-NAME get` prints."""

    username: str = Field("", alias="Username")
    secret: str = Field("", alias="Secret")


def ask_helper(name: str, server: str) -> str:
    """Returns `USER:PASSWORD`, or "" if the helper has no login for the server.

    It raises `ModelForbidden` if the helper fails, and never quotes its output, which may hold the login.
    """
    program = f"docker-credential-{name}"
    if "/" in name or not name.isprintable():
        raise forbidden(f"{name!r:.80} is not the name of a credential helper")
    try:
        done = subprocess.run(
            [program, "get"],
            input=server.encode(),
            capture_output=True,
            timeout=_PATIENCE_SECONDS,
            check=False,
        )
        if done.stdout.strip() == _NO_LOGIN:
            return ""
        done.check_returncode()
        answer = _Answer.model_validate_json(done.stdout)
    except OSError as error:
        raise forbidden(f"cannot run {program}: {error.strerror}") from None
    except (subprocess.SubprocessError, ValidationError):
        raise forbidden(f"`echo {server} | {program} get` fails") from None
    if answer.username == _IDENTITY_TOKEN:
        raise forbidden(f"{program} has an identity token, which is not supported; log in with a password")
    return f"{answer.username}:{answer.secret}" if answer.secret else ""
