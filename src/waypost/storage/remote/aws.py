"""Credentials, region and endpoint, found where the `aws` CLI finds them."""

from __future__ import annotations

import configparser
import http.client
import importlib.util
import os
import threading
import urllib.error
import urllib.request
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any

from waypost.errors import StorageError
from waypost.storage.remote.faults import RequestFault
from waypost.storage.remote.settings import BucketSettings, first_set

_KEYS = ("access_key_id", "secret_access_key", "session_token")
# BucketSettings that make botocore fetch credentials, even where the profile also has keys.
_FETCHED = ("role_arn", "sso_session", "sso_start_url", "credential_process", "login_session")
# Sources that obstore reads too, for when botocore is not installed.
_WORKLOAD_VARIABLES = (
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)
_SIGN_IN = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or sign in with the `aws` CLI."


def _is_true(value: object) -> bool:
    return str(value).lower() in ("true", "1")


@lru_cache(maxsize=4)  # The files are read for every request.
def _parse(text: str) -> dict[str, dict[str, str]]:
    parser = configparser.RawConfigParser(strict=False)
    parser.read_string(text)
    return {" ".join(name.replace('"', "").split()): dict(parser[name]) for name in parser.sections()}


def _sections(variable: str, default: str) -> dict[str, dict[str, str]]:
    path = os.path.expanduser(os.path.expandvars(first_set(variable) or default))
    try:
        with open(path, encoding="utf-8") as file:
            return _parse(file.read())
    except OSError:
        return {}
    except (configparser.Error, UnicodeError):
        pass  # The parser's message quotes the line, which may hold a key.
    raise StorageError(
        f"{path} cannot be parsed. Correct it; `aws configure list` shows whether it is valid.", is_outage=False
    )


def _nested(text: str) -> dict[str, str]:
    """The indented settings under a line such as `s3 =`."""
    return {name.strip(): value.strip() for name, _, value in (line.partition("=") for line in text.splitlines())}


def _read_profile(name: str) -> dict[str, str] | None:
    config = _sections("AWS_CONFIG_FILE", "~/.aws/config")
    in_config = config.get(f"profile {name}", config.get(name) if name == "default" else None)
    in_credentials = _sections("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials").get(name)
    if in_config is None and in_credentials is None:
        return None
    profile = (in_config or {}) | (in_credentials or {})
    services = config.get(f"services {profile.get('services')}", {})
    if endpoint := _nested(services.get("s3", "")).get("endpoint_url"):
        profile["endpoint_url"] = endpoint
    return profile


class Credentials:
    """obstore's credential provider. It looks again at each call, so that an upload outlives a key."""

    def __init__(self, settings: BucketSettings, given: dict[str, str], profile: str | None) -> None:
        self._settings = settings
        self._given = given
        self._profile = profile
        self._plain: dict[str, Any] | None = None
        self._fetcher: Any = None
        self._has_fetched = False
        self._lock = threading.Lock()

    def plain_keys(self) -> dict[str, Any] | None:
        """The keys, if they are written down somewhere and need no fetching."""
        if self._plain is None:
            self._plain = self._look_up()
        else:
            # A file that is being rewritten lacks them for a moment.
            with suppress(StorageError):
                self._plain = self._look_up() or self._plain
        return self._plain

    def _look_up(self) -> dict[str, Any] | None:
        if self._given:
            return self._given
        from_environment = {name: os.environ.get(f"AWS_{name.upper()}") for name in _KEYS}
        if not self._profile and from_environment["access_key_id"]:
            if not from_environment["secret_access_key"]:
                raise StorageError(
                    "AWS_ACCESS_KEY_ID is set, but AWS_SECRET_ACCESS_KEY is not. Set both.", is_outage=False
                )
            return from_environment
        profile = _read_profile(_profile_name(self._profile)) or {}
        from_profile = {name: profile.get(f"aws_{name}") for name in _KEYS}
        outranked = profile.keys() & _FETCHED or (not self._profile and first_set("AWS_WEB_IDENTITY_TOKEN_FILE"))
        if from_profile["access_key_id"] and from_profile["secret_access_key"] and not outranked:
            return from_profile
        return None

    def forget(self) -> None:
        """Fetch anew at the next call, as the server has turned down what was fetched."""
        self._fetcher = None

    def _fetch(self) -> dict[str, Any]:
        import botocore.session

        tries = None if self._has_fetched else 2  # A source that has worked is worth waiting for.
        try:
            with self._lock:
                fetcher = self._fetcher or botocore.session.Session(profile=self._profile).get_credentials()
                self._fetcher = fetcher
            # botocore renews them a quarter of an hour before they expire.
            frozen = fetcher and fetcher.get_frozen_credentials()
        except Exception as error:
            # Other messages can quote the output of a credential process.
            quotable = isinstance(error, botocore.exceptions.ClientError) or "SSO" in type(error).__name__
            detail = self._settings.scrub(str(error)).rstrip(".") if quotable else type(error).__name__
            remedy = "Run `aws sts get-caller-identity` to see why; for SSO, run `aws sso login`."
            raise RequestFault(f"AWS credentials could not be fetched: {detail}", remedy, tries=tries) from None
        if not frozen:
            raise RequestFault("no AWS credentials were found", _SIGN_IN, tries=tries)
        self._has_fetched = True
        return dict(zip(_KEYS, (frozen.access_key, frozen.secret_key, frozen.token), strict=True))

    def __call__(self) -> dict[str, Any]:
        keys = self.plain_keys() or self._fetch()
        self._settings.remember_secrets(keys)
        return {
            "access_key_id": keys["access_key_id"],
            "secret_access_key": keys["secret_access_key"],
            "token": keys.get("session_token") or None,
            # obstore asks again, up to ten times a second, for credentials that are about to expire.
            "expires_at": None if self._given else datetime.now(UTC) + timedelta(minutes=1),
        }


def _profile_name(given: str | None) -> str:
    return given or first_set("AWS_PROFILE", "AWS_DEFAULT_PROFILE") or "default"


def _choose_credentials(settings: BucketSettings, given_profile: str | None, profile: dict[str, str]) -> None:
    config = settings.config
    if "token" in config:
        config["session_token"] = config.pop("token")
    given = {name: config.pop(name) for name in _KEYS if name in config}
    if given and not all(isinstance(given.get(name), str) and given[name] for name in _KEYS[:2]):
        raise ValueError('storage_options needs both "access_key_id" and "secret_access_key", or neither.')
    if settings.credential_provider or _is_true(config.get("skip_signature", first_set("AWS_SKIP_SIGNATURE"))):
        return
    credentials = Credentials(settings, given, given_profile)
    if credentials.plain_keys() or importlib.util.find_spec("botocore"):
        settings.credential_provider = credentials
    elif fetched := sorted(profile.keys() & _FETCHED):
        raise StorageError(
            f"The AWS profile {_profile_name(given_profile)!r} uses {fetched[0]}, which needs botocore. "
            "Install Waypost's `aws` extra, or run `pip install botocore`.",
            is_outage=False,
        )
    elif _is_true(first_set("AWS_EC2_METADATA_DISABLED")) and not first_set(*_WORKLOAD_VARIABLES):
        # obstore would ask the instance's metadata service regardless.
        raise StorageError(
            f"Cannot use s3://{settings.bucket}: no AWS credentials were found. {_SIGN_IN}", is_outage=False
        )


def configure_s3(settings: BucketSettings) -> None:
    config = settings.config
    given_profile = config.pop("profile", None)
    name = _profile_name(given_profile)
    profile = _read_profile(name)
    if profile is None and name != "default" and (given_profile or "access_key_id" not in config):
        raise StorageError(
            f"The AWS profile {name!r} does not exist. Create it with `aws configure`, "
            'or correct AWS_PROFILE or storage_options["profile"].',
            is_outage=False,
        )
    profile = profile or {}
    _choose_credentials(settings, given_profile, profile)

    settings.region_is_fixed = "region" in config
    config.setdefault("region", first_set("AWS_REGION", "AWS_DEFAULT_REGION") or profile.get("region") or "us-east-1")
    settings.ca_bundle = first_set("AWS_CA_BUNDLE") or profile.get("ca_bundle")

    from_environment = first_set("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    endpoint = config.pop("endpoint", None)
    ignore = first_set("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS") or profile.get("ignore_configured_endpoint_urls")
    if not _is_true(ignore):
        endpoint = endpoint or from_environment or profile.get("endpoint_url")
    elif from_environment:  # obstore would use it, unless it is given another.
        endpoint = endpoint or _regional_endpoint(config["region"])
    if _nested(profile.get("s3", "")).get("addressing_style") == "virtual":
        config.setdefault("virtual_hosted_style_request", True)
    if endpoint and _is_true(config.get("virtual_hosted_style_request")) and f"//{settings.bucket}." not in endpoint:
        endpoint = endpoint.replace("//", f"//{settings.bucket}.", 1)
    # Under both names: obstore lets AWS_ENDPOINT_URL_S3 override a plain `endpoint`.
    settings.set_endpoint(endpoint, "endpoint", "aws_endpoint_url_s3")

    # Files are deleted one at a time, and some servers lack the request for many.
    config.setdefault("disable_bulk_delete", True)
    # Signing a body takes a pass of SHA-256 over it, to guard what TLS guards already.
    if "unsigned_payload" in config or first_set("AWS_UNSIGNED_PAYLOAD"):
        return
    if (settings.endpoint or "").startswith("http:"):
        settings.may_use_crc = "checksum_algorithm" not in config and not first_set("AWS_CHECKSUM_ALGORITHM")
    else:
        config["unsigned_payload"] = True


def _regional_endpoint(region: str) -> str:
    return f"https://s3.{region}.amazonaws.com" + (".cn" if region.startswith("cn-") else "")


def ask_region(settings: BucketSettings) -> str | None:
    """The bucket's region, which S3 names in its answer to anyone, even when it turns them away."""
    endpoint = settings.endpoint or _regional_endpoint(settings.config["region"])
    url = endpoint if f"//{settings.bucket}." in endpoint else f"{endpoint}/{settings.bucket}"
    try:
        with urllib.request.urlopen(urllib.request.Request(url, method="HEAD"), timeout=10) as reply:
            headers = reply.headers
    except urllib.error.HTTPError as error:
        with error:
            headers = error.headers
    except (OSError, http.client.HTTPException):
        return None
    return str(headers.get("x-amz-bucket-region", "")) or None
