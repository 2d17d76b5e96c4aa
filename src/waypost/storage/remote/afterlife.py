"""What a bucket keeps, and bills, of the objects that were deleted or overwritten."""

from __future__ import annotations

import json
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

from waypost.storage.remote import aws, gcs
from waypost.storage.remote.settings import BucketSettings

_DAY_S = 86_400


@dataclass(frozen=True, kw_only=True)
class Afterlife:
    """Each is None where the bucket would not say."""

    soft_days: float | None = 0
    """For how long soft delete keeps an object."""
    version_days: float | None = 0
    """For how long an earlier version stays. Infinite if no lifecycle rule removes it."""
    locked_days: float = 0
    """For how long Object Lock forbids that."""


def find_afterlife(settings: BucketSettings, path: str, version: str | None) -> Afterlife:
    """`version` is the one that the server gave to the object at `path`. It shows versioning without any permission."""
    if settings.scheme == "gs":
        return _of_gcs(gcs.ask_bucket(settings), path)
    is_versioned = version not in (None, "", "null")
    if settings.scheme == "az":
        return Afterlife(soft_days=None, version_days=None if is_versioned else 0)
    if not is_versioned:
        return Afterlife()
    lock = _xml(aws.ask_bucket(settings, "object-lock"))
    locked_days = _number(lock, ".//{*}Days") + 365 * _number(lock, ".//{*}Years") if lock is not None else 0
    return Afterlife(
        version_days=_s3_expiry(_xml(aws.ask_bucket(settings, "lifecycle")), path), locked_days=locked_days
    )


def _xml(body: bytes) -> ElementTree.Element | None:
    with suppress(ElementTree.ParseError):
        return ElementTree.fromstring(body)
    return None


def _number(element: ElementTree.Element, path: str) -> int:
    text = element.findtext(path) or ""
    return int(text) if text.isdecimal() else 0


def _s3_expiry(lifecycle: ElementTree.Element | None, path: str) -> float | None:
    if lifecycle is not None and lifecycle.findtext("{*}Code") == "NoSuchLifecycleConfiguration":
        return math.inf
    if lifecycle is None or not lifecycle.tag.endswith("LifecycleConfiguration"):
        return None
    # A rule that spares the newest versions spares a deleted checkpoint, whose files have one version each.
    days = [
        _number(rule, "{*}NoncurrentVersionExpiration/{*}NoncurrentDays")
        for rule in lifecycle.findall("{*}Rule")
        if rule.findtext("{*}Status") == "Enabled"
        and path.startswith(rule.findtext(".//{*}Prefix") or "")
        and rule.find(".//{*}Tag") is None
        and not _number(rule, "{*}NoncurrentVersionExpiration/{*}NewerNoncurrentVersions")
    ]
    return min(filter(None, days), default=math.inf)


def _of_gcs(body: bytes, path: str) -> Afterlife:
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        if (bucket := json.loads(body))["kind"] == "storage#bucket":
            soft_days = int(bucket.get("softDeletePolicy", {}).get("retentionDurationSeconds", 0)) / _DAY_S
            if not bucket.get("versioning", {}).get("enabled"):
                return Afterlife(soft_days=soft_days)
            days = [_gcs_expiry(rule, path) for rule in bucket.get("lifecycle", {}).get("rule", [])]
            return Afterlife(soft_days=soft_days, version_days=min(days, default=math.inf))
    return Afterlife(soft_days=None)


def _gcs_expiry(rule: dict[str, Any], path: str) -> float:
    condition = rule["condition"]
    applies = (
        rule["action"]["type"] == "Delete"
        and path.startswith(tuple(condition.get("matchesPrefix", [""])))
        and condition.keys() <= {"matchesPrefix", "daysSinceNoncurrentTime", "age", "isLive"}
        and not condition.get("isLive")
    )
    return float(max(condition.get("daysSinceNoncurrentTime", 0), condition.get("age", 0))) if applies else math.inf
