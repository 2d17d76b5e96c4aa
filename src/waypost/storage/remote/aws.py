"""Giving obstore the credentials, region and endpoint that botocore finds."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import botocore.credentials
import botocore.session
from botocore import exceptions
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.configprovider import ConfiguredEndpointProvider
from botocore.httpsession import URLLib3Session
from botocore.utils import get_environ_proxies

from waypost.errors import StorageError
from waypost.storage.remote.faults import RequestFault
from waypost.storage.remote.settings import BucketSettings, cloud_environment, first_set

_KEYS = ("access_key_id", "secret_access_key", "session_token")
_SIGN_IN = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or sign in with the `aws` CLI."
_NO_SETTINGS = Config(signature_version=botocore.UNSIGNED, ignore_configured_endpoint_urls=True)


def _is_true(value: object) -> bool:
    return str(value).lower() in ("true", "1")


def _usable_variables() -> dict[str, Any]:
    """botocore's settings, less the variables that are empty, as `NAME=${NAME}` leaves them, or not of their type."""

    def is_usable(name: str, convert: Callable[[str], object] | None) -> bool:
        try:
            (convert or str)(text := os.environ.get(name, ""))
        except ValueError:
            return False
        return bool(text)

    settings = {}
    for setting, (in_file, names, default, convert) in botocore.session.Session.SESSION_VARIABLES.items():
        listed = sorted([names] if isinstance(names, str) else names or (), reverse=setting == "profile")
        if (usable := [name for name in listed if is_usable(name, convert)]) or os.environ.keys() & listed:
            settings[setting] = in_file, usable, default, convert
    return settings


def _new_session(profile: str | None, *, may_lack_profile: bool = False) -> Any:
    """One whose files have been parsed, and whose profile exists."""
    variables = _usable_variables()
    session = botocore.session.Session(variables, profile=profile)
    try:
        if session.profile not in session.available_profiles and (may_lack_profile or session.profile == "default"):
            session = botocore.session.Session(variables | {"profile": (None, [], None, None)})
        session.get_scoped_config()
        return session
    except exceptions.ProfileNotFound:
        problem = (
            f"The AWS profile {session.profile!r} does not exist. Create it with `aws configure`, "
            'or correct AWS_PROFILE or storage_options["profile"].'
        )
    except exceptions.ConfigParseError as error:  # Its cause quotes the line, which may hold a key.
        cause = error.kwargs.get("error") or error.__context__
        line = getattr(cause, "lineno", None) or next((number for number, _ in getattr(cause, "errors", ())), None)
        problem = (
            f"{error.kwargs['path']} cannot be parsed{f', at line {line}' if line else ''}. "
            "Correct it; `aws configure list` shows whether it is valid."
        )
    raise StorageError(problem, is_outage=False)


def _has_written_keys(session: Any) -> bool:
    return {"aws_access_key_id", "aws_secret_access_key"} <= set(session.get_scoped_config())


class AwsCredentials:
    """obstore's credential provider. It follows the environment and the files, so that an upload outlives a key."""

    def __init__(self, settings: BucketSettings, session: Any, profile: str | None) -> None:
        self._settings, self._profile, self._lock = settings, profile, threading.Lock()
        names = (session.get_config_variable(each) for each in ("config_file", "credentials_file"))
        self._files = [Path(os.path.expandvars(name)).expanduser() for name in names]
        self._inputs: object = self._read_inputs()
        self._has_worked = False
        self._adopt(session)

    def _adopt(self, session: Any) -> None:
        self._session = session
        if _has_written_keys(session):
            with suppress(exceptions.BotoCoreError):
                session.get_credentials()  # Now, while the file is whole.

    def _read_inputs(self) -> object:
        found: list[object] = [cloud_environment()]
        for file in self._files:
            with suppress(OSError):
                found.append(file.read_bytes())
        return found

    def forget(self) -> None:
        """Fetch anew at the next call, as the server has turned down what was fetched."""
        self._inputs = None

    def _current(self) -> Any:
        with self._lock:
            if (inputs := self._read_inputs()) != self._inputs:
                self._inputs = inputs
                # A file that is being rewritten is broken, or lacks its keys, for a moment.
                with suppress(StorageError):
                    if _has_written_keys(session := _new_session(self._profile)) or not _has_written_keys(
                        self._session
                    ):
                        self._adopt(session)
            return self._session.get_credentials()

    def __call__(self) -> dict[str, Any]:
        tries = None if self._has_worked else 2  # A source that has worked is worth waiting for.
        try:
            found = self._current()
            frozen = found and found.get_frozen_credentials()  # Renewed a quarter of an hour before they expire.
        except Exception as error:
            # Other messages can quote the output of a credential process.
            quotable = exceptions.ClientError | exceptions.SSOError | exceptions.PartialCredentialsError
            detail = (
                self._settings.scrub(str(error)).rstrip(".") if isinstance(error, quotable) else type(error).__name__
            )
            remedy = "Run `aws sts get-caller-identity` to see why; for SSO, run `aws sso login`."
            if isinstance(error, exceptions.PartialCredentialsError):
                remedy = _SIGN_IN
            elif type(error) is RuntimeError and first_set("AWS_CREDENTIAL_EXPIRATION"):
                detail, remedy = "AWS_CREDENTIAL_EXPIRATION has passed", "Renew the keys, or unset that variable."
            raise RequestFault(f"AWS credentials could not be fetched: {detail}", remedy, tries=tries) from None
        if not frozen:
            raise RequestFault("no AWS credentials were found", _SIGN_IN, tries=tries)
        self._has_worked = True
        keys = {"access_key_id": frozen.access_key, "secret_access_key": frozen.secret_key, "token": frozen.token}
        self._settings.remember_secrets(keys)
        # obstore asks again, up to ten times a second, for credentials that are about to expire.
        return keys | {"expires_at": datetime.now(UTC) + timedelta(minutes=1)}


def _choose_credentials(settings: BucketSettings, session: Any, profile: str | None) -> None:
    config = settings.config
    if "token" in config:
        config["session_token"] = config.pop("token")
    given = {name: config.pop(name) for name in _KEYS if name in config}
    if given and not all(isinstance(given.get(name), str) and given[name] for name in _KEYS[:2]):
        raise ValueError('storage_options needs both "access_key_id" and "secret_access_key", or neither.')
    if settings.credential_provider or _is_true(config.get("skip_signature", first_set("AWS_SKIP_SIGNATURE"))):
        return
    if given:  # Through a provider, or obstore would add the environment's session token to them.
        keys = {"token": given.pop("session_token", None) or None, "expires_at": None, **given}
        settings.credential_provider = keys.copy
    else:
        settings.credential_provider = AwsCredentials(settings, session, profile)


def _endpoint(settings: BucketSettings, session: Any) -> str | None:
    from_environment = first_set("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    if given := settings.config.pop("endpoint", None):
        return str(given)
    if session.get_config_variable("ignore_configured_endpoint_urls"):
        # obstore would use the environment's, unless it is given another.
        return from_environment and _regional_endpoint(settings.config["region"])
    try:
        return (
            from_environment
            or ConfiguredEndpointProvider(session.full_config, session.get_scoped_config(), "s3").provide()
        )
    except exceptions.InvalidConfigError as error:
        raise StorageError(f"The AWS profile is not valid: {error} Correct it.", is_outage=False) from None


def configure_s3(settings: BucketSettings) -> None:
    config = settings.config
    profile = config.pop("profile", None)
    session = _new_session(profile, may_lack_profile=not profile and "access_key_id" in config)
    _choose_credentials(settings, session, profile)
    settings.region_is_fixed = "region" in config
    config.setdefault("region", first_set("AWS_REGION") or session.get_config_variable("region") or "us-east-1")
    settings.ca_bundle = session.get_config_variable("ca_bundle")
    endpoint = _endpoint(settings, session)
    if settings.bucket.endswith("--x-s3") and not endpoint:  # A directory bucket, whose sessions come from AWS alone.
        config.setdefault("s3_express", True)
    if (session.get_config_variable("s3") or {}).get("addressing_style") == "virtual":
        config.setdefault("virtual_hosted_style_request", True)
    if endpoint and _is_true(config.get("virtual_hosted_style_request")) and f"//{settings.bucket}." not in endpoint:
        endpoint = endpoint.replace("//", f"//{settings.bucket}.", 1)
    # Under both names: obstore lets AWS_ENDPOINT_URL_S3 override a plain `endpoint`.
    settings.set_endpoint(endpoint, "endpoint", "aws_endpoint_url_s3")
    # Files are deleted one at a time, and some servers lack the request for many.
    config.setdefault("disable_bulk_delete", True)
    # Signing a body takes a pass of SHA-256 over it, to guard what TLS guards already.
    if not ((settings.endpoint or "").startswith("http:") or first_set("AWS_UNSIGNED_PAYLOAD")):
        config.setdefault("unsigned_payload", True)


def _regional_endpoint(region: str) -> str:
    client = _new_session(None, may_lack_profile=True).create_client("s3", region, config=_NO_SETTINGS)
    return str(client.meta.endpoint_url)


def _bucket_url(settings: BucketSettings) -> str:
    endpoint = settings.endpoint or _regional_endpoint(settings.config["region"])
    return endpoint if f"//{settings.bucket}." in endpoint else f"{endpoint}/{settings.bucket}"


def ask_region(settings: BucketSettings) -> str | None:
    """The bucket's region, which S3 names in its answer to anyone, even when it turns them away."""
    reply = send(settings, AWSRequest("HEAD", _bucket_url(settings)))
    return (reply and str(reply.headers.get("x-amz-bucket-region", ""))) or None


def ask_bucket(settings: BucketSettings, setting: str) -> bytes:
    """The server's answer about one of the bucket's settings, which may be a refusal. Empty if there is none."""
    request = AWSRequest("GET", f"{_bucket_url(settings)}?{setting}")
    if settings.credential_provider and isinstance(keys := settings.credential_provider(), dict):
        signer = botocore.credentials.Credentials(keys["access_key_id"], keys["secret_access_key"], keys.get("token"))
        S3SigV4Auth(signer, "s3", settings.config["region"]).add_auth(request)
    reply = send(settings, request)
    return bytes(reply.content) if reply else b""


def send(settings: BucketSettings, request: AWSRequest) -> Any:
    """One try of a request that obstore does not have. None if there is no answer."""
    proxies = get_environ_proxies(request.url)
    http = URLLib3Session(verify=settings.ca_bundle or True, proxies=proxies, timeout=10)
    with closing(http), suppress(exceptions.BotoCoreError):
        return http.send(request.prepare())
    return None
