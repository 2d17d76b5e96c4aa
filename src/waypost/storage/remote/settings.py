"""What `storage_options` and the environment say about reaching a bucket."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, urlsplit

from waypost.storage.remote.faults import DEFAULT_RETRY_SECONDS
from waypost.units import to_seconds

_DEFAULT_STALL_SECONDS = 60.0
_OPTION_PREFIXES = {"s3": "aws_", "gs": "google_", "az": "azure_storage_|azure_"}
_ALIASES = {"endpoint_url": "endpoint", "base_url": "endpoint", "region_name": "region"}
_SECRET_NAME = re.compile("key|secret|token|connection_string", re.IGNORECASE)
# The options that say who is calling. One of them sets aside every credential in the environment.
_AZURE_CREDENTIAL_TYPES = {
    "account_key": "access_key",
    "sas_key": "sas_token",
    "sas_token": "sas_token",
    "token": "bearer_token",
    "client_secret": "client_secret",
}


@dataclass(repr=False)
class BucketSettings:
    """The arguments of an obstore client, and Waypost's own."""

    scheme: str
    bucket: str
    config: dict[str, Any]
    client_options: dict[str, Any]
    credential_provider: Callable[[], Any] | None
    retry_seconds: float | None
    stall_seconds: float
    endpoint: str | None = None
    ca_bundle: str | None = None
    region_is_fixed: bool = False
    secrets: set[str] = field(default_factory=set)

    @property
    def deadline_seconds(self) -> float:
        return self.retry_seconds or DEFAULT_RETRY_SECONDS

    def set_endpoint(self, endpoint: object, *names: str) -> None:
        """Check `endpoint`, and pass it to obstore under each of `names`."""
        if not endpoint:
            return
        try:
            parts = urlsplit(str(endpoint))
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid or re.search(r"[@?#\s]", str(endpoint)):
            raise ValueError(
                f"The endpoint for {self.scheme}://{self.bucket} must have the form https://host[:port], "
                "without keys or a query. Correct it in storage_options or the environment."
            )
        self.endpoint = str(endpoint).rstrip("/")
        self.config.update(dict.fromkeys(names, self.endpoint))
        if parts.scheme == "http":
            self.client_options.setdefault("allow_http", True)

    def remember_secrets(self, values: Mapping[str, Any]) -> None:
        found = {v for name, v in values.items() if _SECRET_NAME.search(name) and isinstance(v, str)}
        self.secrets = self.secrets | {secret for secret in found if len(secret) >= 6}

    def scrub(self, text: str) -> str:
        """`text` without queries, which carry signatures, and without any secret that is known here."""
        for secret in sorted(self.secrets, key=len, reverse=True):
            text = text.replace(secret, "***").replace(quote(secret, safe=""), "***")
        return re.sub(r"\?[\w-]+=\S*|\bsig=[^\s&]*", "", text)


def cloud_environment() -> dict[str, str]:
    return {name: os.environ[name] for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))}


def first_set(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def pop_seconds(options: dict[str, Any], name: str) -> float | None:
    value = options.pop(name, None)
    return None if value is None else to_seconds(value, name=f'storage_options["{name}"]')


def common_settings(scheme: str, bucket: str, options: Mapping[str, Any]) -> BucketSettings:
    """Takes out the options that all clouds share. The rest stay in `config`, under their shortest names."""
    config = {}
    for name, value in options.items():
        name = re.sub(f"^({_OPTION_PREFIXES[scheme]})", "", name.lower())
        if value is not None:
            config[_ALIASES.get(name, name)] = value
    client_options = config.pop("client_options", {})
    provider = config.pop("credential_provider", None)
    if not isinstance(client_options, Mapping):
        raise TypeError('storage_options["client_options"] must be a dict of obstore\'s client options.')
    if provider is not None and not callable(provider):
        raise TypeError('storage_options["credential_provider"] must be a function that returns credentials.')
    client_options = dict(client_options)
    if "allow_http" in config:
        client_options["allow_http"] = config.pop("allow_http")
    retry_seconds = pop_seconds(config, "retry_for")
    stall_seconds = pop_seconds(config, "stall_timeout") or _DEFAULT_STALL_SECONDS
    settings = BucketSettings(scheme, bucket, config, client_options, provider, retry_seconds, stall_seconds)
    settings.remember_secrets(config)
    settings.remember_secrets(cloud_environment())
    return settings


def configure_azure(settings: BucketSettings) -> None:
    """Adds the variables that the `az` CLI reads, and obstore does not."""
    config = settings.config
    text = config.pop("connection_string", None) or first_set("AZURE_STORAGE_CONNECTION_STRING") or ""
    given = {name.strip().lower(): value for name, _, value in (t.partition("=") for t in text.split(";"))}
    account = given.get("accountname") or first_set("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT")
    if config.get("account_name", account) != account and given.get("accountname"):
        given = {}  # It describes another account.
    if account:
        config.setdefault("account_name", account)
    if not settings.credential_provider and not config.keys() & _AZURE_CREDENTIAL_TYPES.keys():
        if signature := given.get("sharedaccesssignature"):
            config["sas_key"] = signature
        elif key := given.get("accountkey") or first_set("AZURE_STORAGE_KEY"):
            config["account_key"] = key
    for name, kind in _AZURE_CREDENTIAL_TYPES.items():
        if name in config:
            config.setdefault("credential_type", kind)
    endpoint = config.pop("endpoint", None) or given.get("blobendpoint")
    if not endpoint and (suffix := given.get("endpointsuffix")):
        endpoint = f"https://{config.get('account_name')}.blob.{suffix}"
    settings.set_endpoint(endpoint or first_set("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"), "endpoint")
    settings.remember_secrets(config)
    if "account_name" not in config and not (config.get("use_emulator") or first_set("AZURE_STORAGE_USE_EMULATOR")):
        raise ValueError(
            f"az://{settings.bucket} needs a storage account. "
            'Set AZURE_STORAGE_ACCOUNT_NAME, or storage_options["account_name"].'
        )
