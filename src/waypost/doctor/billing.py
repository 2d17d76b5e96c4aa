"""Saying what a bucket bills for the checkpoints that retention has deleted, and how to stop that."""

from __future__ import annotations

import math

from waypost.storage.remote.afterlife import Afterlife
from waypost.units import format_bytes

_SAVES_A_DAY, _GCS_DEFAULT_DAYS = 144, 7
_EXPIRE = {
    "s3": "Add a lifecycle rule for the run's prefix with NoncurrentVersionExpiration after 1 day and "
    "ExpiredObjectDeleteMarker, or use a bucket without versioning.",
    "gs": "Add a lifecycle rule that deletes with daysSinceNoncurrentTime 1, or use a bucket without versioning.",
    "az": "Add a lifecycle rule that deletes previous versions after 1 day, or turn off blob versioning.",
}


def explain(url: str, afterlife: Afterlife, state_bytes: int | None) -> tuple[str, str]:
    """The finding and its remedy. Neither is a failure, since the bucket's owner may want it so."""
    scheme, _, rest = url.partition("://")
    soft, versions, locked = afterlife.soft_days, afterlife.version_days, afterlife.locked_days
    found, remedies = [], []
    if soft is None and scheme == "az":
        found.append("Soft delete, which cannot be seen from here, bills deleted checkpoints for as long as it is set.")
        remedies.append("Check it with `az storage account blob-service-properties show`.")
    elif soft != 0:
        if soft is None:
            found.append("The bucket's settings could not be read, which takes storage.buckets.get and the gcs extra.")
        default, soft = " by default" * (soft is None), soft or _GCS_DEFAULT_DAYS
        found.append(f"Soft delete keeps deleted checkpoints for {soft:g} days{default}.")
        remedies.append(f"Run `gcloud storage buckets update gs://{rest.partition('/')[0]} --clear-soft-delete`.")
    if versions is None:
        found.append("Versioning keeps deleted checkpoints, for good unless a lifecycle rule expires them.")
    elif versions:
        how_long = "for good" if math.isinf(versions) else f"for {versions:g} day{'s' * (versions != 1)}"
        found.append(f"Versioning keeps deleted checkpoints {how_long}.")
    if versions is None or versions > 1:
        remedies.append(_EXPIRE[scheme])
    if locked:
        found.append(f"Object Lock keeps every checkpoint for {locked:g} days at least.")
        remedies.append("Save to a bucket without a default retention, and `waypost copy` here what must be locked.")
    if not found:
        return "deleted checkpoints are not kept", ""
    days = (soft or 0) + max(math.inf if versions is None else versions, locked)
    if days:
        count = round(_SAVES_A_DAY * (1 if math.isinf(days) else days))
        size = f" ({format_bytes(count * state_bytes)})" if state_bytes else ""
        more = " more each day" * math.isinf(days)
        found.append(
            f"With a save every 10 minutes, you pay for {count:,} checkpoints{size}{more}, whatever Keep says."
        )
    return " ".join(found), " ".join(remedies)
