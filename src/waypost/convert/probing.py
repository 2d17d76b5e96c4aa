"""Whether a location holds another program's checkpoint. Every load asks, so this imports no converter."""

from __future__ import annotations

import os

from waypost.errors import NotFoundError, StorageError
from waypost.format.record import RECORD_NAME
from waypost.run.names import ATTEMPTS, INTENT_NAME, MARKS, Folder
from waypost.storage.base import Listing, Store
from waypost.storage.locations import Location, StorageOptions, open_store, split_location


def is_foreign(location: Location, options: StorageOptions | None) -> bool:
    """Whether it is a file, or a folder with something in it that is not Waypost's own format."""
    above, name = split_location(location)
    store = open_store(location, options)
    if os.path.isfile(store.url):
        return True
    listing = store.list("")
    if listing == Listing():
        try:
            return bool(name) and is_file(open_store(above, options), name)
        except StorageError as error:  # Keys that are good for the run alone.
            if error.is_outage:
                raise
            return False
    # A run may hold exported weights too, and the shards of a save that did not finish are safetensors files.
    if {ATTEMPTS, MARKS} & set(listing.folders) or any(map(Folder.parse, listing.folders)):
        return False
    from waypost.convert.llmq import is_llmq

    return is_llmq(listing) or not {INTENT_NAME, RECORD_NAME} & set(listing.files)


def is_file(store: Store, name: str) -> bool:
    try:
        store.read(name, 1)
    except NotFoundError:
        return False
    return True
