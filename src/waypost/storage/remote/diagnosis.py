"""From an obstore exception to a fault with a cause and a remedy.

obstore tells failures apart only in its messages. Those quote signed URLs and whole error documents, where S3
repeats the session token, so no more than the status, the code and one scrubbed sentence is passed on.
"""

from __future__ import annotations

import html
import re

from waypost.storage.remote.faults import Exists, Missing, RequestFault, Unsupported, passing
from waypost.storage.remote.settings import BucketSettings

# About six seconds. An address that has never answered is more likely wrong than down.
_TRIES_AT_FIRST_CONTACT = 7
_EXPIRED = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "RequestExpired"}
_WRONG_KEYS = {
    "SignatureDoesNotMatch": "the secret key is wrong",
    "InvalidAccessKeyId": "the access key is unknown to the server",
    "InvalidToken": "the session token is wrong",
    "InvalidTokenId": "the session token is wrong",
    "AuthenticationFailed": "the account key or token is wrong or has expired",
    "AuthorizationFailure": "the account key or token is wrong, or the account's firewall is closed",
}
_WRONG_REGION = {"PermanentRedirect", "IllegalLocationConstraintException", "InvalidRegion"}
_PASSING_CODES = {"RequestTimeout", "IncompleteBody", "OperationAborted", "NoSuchUpload"}
_GARBLED = {"BadDigest", "XAmzContentChecksumMismatch", "XAmzContentSHA256Mismatch"}
_FETCHING_CREDENTIALS = re.compile(
    r"External \w+ credential provider|Error performing token request|/latest/(api/token|meta-data/iam)"
)
_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, the profile, or storage_options",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS, or storage_options",
    "az": "AZURE_STORAGE_ACCOUNT_KEY or the other AZURE_ variables, or storage_options",
}


class Rejected(RequestFault):
    """The credentials were turned down. Newer ones might not be."""


class WrongRegion(RequestFault):
    region: str | None = None


class ChecksumWanted(RequestFault):
    """The bucket takes only writes with a checksum header, as S3 does under Object Lock."""


class Unexplained404(RequestFault):
    """Something was not found: the file, the bucket, or a gateway's way to the server."""


class PastTheEnd(RequestFault):
    """A range starts after the file's last byte."""


def _field(text: str, name: str) -> str:
    found = re.search(f"<{name}>([^<\n]*)", text)
    return html.unescape(found[1]).strip() if found else ""


def _unanswered(text: str, details: str, settings: BucketSettings, reached: bool) -> RequestFault:
    server = settings.endpoint or "the server"
    if "InvalidCertificate" in details:
        remedy = 'Name your CA in AWS_CA_BUNDLE, or in storage_options["client_options"]["root_certificate"].'
        return RequestFault(f"the TLS certificate of {server} is not trusted", remedy)
    if "InvalidContentType" in details:
        return RequestFault(f"{server} does not speak TLS", "Check the endpoint; it may need http://.")
    if "kind: Builder" in details or "InvalidPath" in details:
        return RequestFault(settings.scrub(text.splitlines()[0]), "Check the location and storage_options.")
    if "ConnectError" in details and "TimedOut" not in details:
        how = "refused the connection" if "ConnectionRefused" in details else "could not be reached"
        fault = passing(f"{server} {how}", "Check the endpoint, and that the server is running")
        if not reached and settings.retry_seconds is None:
            fault.tries = _TRIES_AT_FIRST_CONTACT
        return fault
    if "TimedOut" in details:
        remedy = 'Check the network; on a slow one, raise storage_options["stall_timeout"]'
        return passing(f"the connection to {server} stalled", remedy)
    if "HTTP error" in text:
        return passing(f"the connection to {server} was cut")
    return passing(f"the reply of {server} made no sense", "Check that the endpoint is that of the storage API")


def diagnose(error: Exception, settings: BucketSettings, *, reached: bool) -> RequestFault:
    """`reached` says whether this process has had an answer from the bucket before."""
    text, _, details = str(error).partition("Debug source:")
    # Azure's deletions report in a form of their own.
    status_match = re.search(r"status code: (\d{3})|\(code: (\d{3})\)", text)
    status = int(status_match[1] or status_match[2]) if status_match else 0
    code = _field(text, "Code")
    said = " ".join(filter(None, [str(status or ""), code]))
    if message := _field(text, "Message"):
        said += f": {settings.scrub(message).rstrip('.')[:300]}"
    said = settings.scrub(said)
    check_keys = f"Check {_CREDENTIALS[settings.scheme]}."

    if _FETCHING_CREDENTIALS.search(text):
        worth_waiting = reached and not 400 <= status < 429
        return Rejected("credentials could not be fetched", check_keys, tries=None if worth_waiting else 3)
    if code in ("NoSuchBucket", "ContainerNotFound") or "specified container does not exist" in text:
        kind = "container" if settings.scheme == "az" else "bucket"
        where = f" at {settings.endpoint}" if settings.endpoint else ""
        return RequestFault(f"the {kind} {settings.bucket!r} does not exist{where}", "Create it, or correct its name.")
    if code in ("NoSuchKey", "BlobNotFound") or "specified blob does not exist" in text:
        return Missing("the file does not exist")
    region = _field(text, "Region") if code == "AuthorizationHeaderMalformed" else ""
    if region or code in _WRONG_REGION or "redirect without LOCATION" in text:
        fault = WrongRegion("the bucket is in another region")
        fault.region = region or None
        return fault
    if code in _EXPIRED:
        remedy = "Renew them. For long runs use a role or a profile, whose credentials are renewed as needed."
        return Rejected(f"the credentials have expired ({status} {code})", remedy, tries=4)
    if code in _WRONG_KEYS or status == 401:
        cause = _WRONG_KEYS.get(code, "the credentials are wrong or have expired")
        return Rejected(f"{cause} ({status} {code}".rstrip() + ")", check_keys, tries=2)
    if code == "MissingContentMD5" or (status == 400 and re.search("Content-MD5|x-amz-checksum-.* required", message)):
        return ChecksumWanted(f"the server answered {said}", 'Set storage_options["checksum_algorithm"] to "SHA256".')
    if code == "RequestTimeTooSkewed":
        return RequestFault("this machine's clock differs too much from the server's", "Set the clock.")
    if status == 403:
        remedy = "Allow these credentials to list, read, write and delete under the run."
        return Rejected(f"access was denied ({said})", remedy, tries=2)
    if type(error).__name__ == "AlreadyExistsError" and code != "OperationAborted":
        return Exists(f"the server answered {said}")
    if status == 501 or code == "NotImplemented" or isinstance(error, NotImplementedError):
        return Unsupported(f"the server does not implement the request ({said})", "Use another server.")
    if status == 416:
        return PastTheEnd("the file is shorter than it was", "Do not replace a file that is being read.")
    if code in _GARBLED:
        return RequestFault(f"the data was damaged on its way ({said})", "Check the network.", tries=None)
    if code == "SlowDown" or status == 429:
        return passing(f"the server is throttling requests ({said})", "Spread the files with prefix_strategy=")
    if status >= 500 or status == 408 or code in _PASSING_CODES or (code and not status):
        return passing(f"the server answered {said}")
    if status == 404:
        return Unexplained404(f"the server answered {said}", "Check the endpoint and the bucket's name.", tries=3)
    if status:
        return RequestFault(
            f"the server answered {said}", "Check storage_options, and the bucket's settings and quota."
        )
    return _unanswered(text, details, settings, reached)
