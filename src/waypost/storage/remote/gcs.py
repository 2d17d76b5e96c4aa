"""Google's credentials. obstore reads keys and users' logins; federated and impersonated ones take google-auth."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from datetime import UTC
from pathlib import Path
from typing import Any

from botocore.awsrequest import AWSRequest

from waypost.errors import StorageError
from waypost.storage.remote.aws import send
from waypost.storage.remote.faults import RequestFault, passing
from waypost.storage.remote.settings import BucketSettings, first_set

_OWN_CREDENTIALS = ("service_account", "bearer_token", "skip_signature")
_FOR_GOOGLE_AUTH = ("external_account", "external_account_authorized_user", "impersonated_service_account")
_SCOPE = "https://www.googleapis.com/auth/cloud-platform"


class GcsCredentials:
    """obstore's credential provider. It makes no request until it is called."""

    def __init__(self, settings: BucketSettings, path: str, info: dict[str, Any]) -> None:
        try:
            from google.auth.exceptions import GoogleAuthError
            from google.auth.transport.requests import Request
        except ImportError:
            remedy = "Install them with: pip install 'google-auth[requests]'"
            text = f"The {info['type']} credentials in {path} need google-auth and requests. {remedy}"
            raise StorageError(text, is_outage=False) from None
        self._settings, self._path, self._request = settings, path, Request()
        try:
            self._credentials = _parse(info)
        except (GoogleAuthError, KeyError, ValueError) as error:
            text = f"The credentials in {path} are not valid: {settings.scrub(str(error.args[0]))} Make them anew."
            raise StorageError(text, is_outage=False) from None

    def __call__(self) -> dict[str, Any]:
        from google.auth import exceptions

        try:
            if not self._credentials.valid:
                self._credentials.refresh(self._request)
        except exceptions.GoogleAuthError as error:
            reason = f"the credentials in {self._path} gave no token: {self._settings.scrub(str(error))}"
            if isinstance(error, exceptions.TransportError) or error.retryable:
                raise passing(reason, "Check that their token service can be reached") from None
            raise RequestFault(reason, "Log in again, or correct the file.") from None
        token, expiry = self._credentials.token, self._credentials.expiry
        self._settings.remember_secrets({"token": token})
        return {"token": token, "expires_at": expiry and expiry.replace(tzinfo=UTC)}


def _parse(info: dict[str, Any]) -> Any:
    """Not with `google.auth.default`, which would also ask Google for the project's name."""
    from google.auth import aws, external_account_authorized_user, identity_pool, impersonated_credentials, pluggable

    if info["type"] == "impersonated_service_account":
        return impersonated_credentials.Credentials.from_impersonated_service_account_info(info, scopes=[_SCOPE])
    if info["type"] == "external_account_authorized_user":
        return external_account_authorized_user.Credentials.from_info(info)
    source = info["credential_source"]
    kind = pluggable if "executable" in source else aws if "environment_id" in source else identity_pool
    return kind.Credentials.from_info(info, scopes=[_SCOPE])


def configure_gcs(settings: BucketSettings) -> None:
    config = settings.config
    settings.set_endpoint(config.pop("endpoint", None) or first_set("GOOGLE_BASE_URL"), "base_url")
    named = [*config, *(name.lower().removeprefix("google_") for name in os.environ if name.startswith("GOOGLE_"))]
    if settings.credential_provider or any(name.startswith(_OWN_CREDENTIALS) for name in named):
        return
    path = config.get("application_credentials") or first_set("GOOGLE_APPLICATION_CREDENTIALS")
    path = str(path or os.path.expanduser("~/.config/gcloud/application_default_credentials.json"))
    try:
        info = json.loads(Path(path).read_bytes())
    except (OSError, ValueError):  # obstore says what is wrong, if it needs the file.
        return
    if isinstance(info, dict) and info.get("type") in _FOR_GOOGLE_AUTH:
        settings.credential_provider = GcsCredentials(settings, path, info)


def ask_bucket(settings: BucketSettings) -> bytes:
    """The server's answer about the bucket's settings, which may be a refusal. Empty if there is none."""
    if not (token := _token(settings)):
        return b""
    url = f"{settings.endpoint or 'https://storage.googleapis.com'}/storage/v1/b/{settings.bucket}"
    reply = send(settings, AWSRequest("GET", url, headers={"Authorization": f"Bearer {token}"}))
    return bytes(reply.content) if reply else b""


def _token(settings: BucketSettings) -> str | None:
    """obstore does not give out the tokens that it fetches, so google-auth has to fetch another."""
    if settings.credential_provider:
        return given.get("token") if isinstance(given := settings.credential_provider(), dict) else None
    named = {
        name.lower().removeprefix("google_"): os.environ[name] for name in os.environ if name.startswith("GOOGLE_")
    }
    named |= settings.config
    if "bearer_token" in named or "skip_signature" in named:
        return named.get("bearer_token")
    try:
        import google.auth
        from google.auth.exceptions import GoogleAuthError
        from google.auth.transport.requests import Request
        from google.oauth2 import service_account
    except ImportError:
        return None
    with suppress(GoogleAuthError, OSError, ValueError):
        credentials: Any
        if key := next((str(named[name]) for name in named if name.startswith("service_account")), None):
            info = json.loads(key if key.lstrip().startswith("{") else Path(key).read_bytes())
            credentials = service_account.Credentials.from_service_account_info(info, scopes=[_SCOPE])
        else:
            credentials, _ = google.auth.default([_SCOPE])
        credentials.refresh(Request())
        return str(credentials.token)
    return None
