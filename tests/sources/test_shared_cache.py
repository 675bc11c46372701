"""Concurrent population of one cache by several processes."""

import threading

from filelock import FileLock

from helpers import wait_until
from lapsight.sources.cache.blob_store import (
    BlobStore,
    get_blob_store_path,
    get_or_create_entry,
    populate_cache,
)


def test_populate_cache_defers_locked_entries(tmp_path, monkeypatch):
    monkeypatch.setattr("lapsight.core.concurrency.count_usable_cores", lambda: 1)
    created_indices = []
    blob_stores = []

    def load_entry(index, wait):
        def generate_blobs(metadata):
            created_indices.append(index)
            yield bytes([index])

        return get_or_create_entry(tmp_path, [], [index], generate_blobs, wait)

    locked_path = get_blob_store_path(tmp_path, [], [0])
    locked_path.parent.mkdir()
    worker = threading.Thread(
        target=lambda: blob_stores.extend(populate_cache(load_entry, range(4)))
    )
    with FileLock(locked_path.with_name("lock")):
        worker.start()
        wait_until(lambda: created_indices == [1, 2, 3])
    worker.join()
    assert [blob_store[0] for blob_store in blob_stores] == [bytes([index]) for index in range(4)]
    assert BlobStore(locked_path)[0] == b"\0"
