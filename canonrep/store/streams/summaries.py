"""The file that holds a closed segment's summary, beside its checksums.

It is derived, so nothing here is synced and nothing depends on it. A summary that is torn, damaged,
of another version, or older than the last change to its segment, reads as absent.
"""

from functools import partial
from zlib import crc32

from canonrep.formats.metric_columns import SummaryLines
from canonrep.formats.segment_summaries import summarised
from canonrep.store.access import SpoolAccess
from canonrep.store.fs import failures, syscalls
from canonrep.store.fs.folders import Folders
from canonrep.store.streams import segments
from canonrep.store.streams.scanning import Cursor, Scan
from canonrep.store.streams.segments import SUMMARY, Segment
from canonrep.support.interrupts import suppress

# A smaller segment is quick to read, and is not worth another file.
SMALLEST_BYTES = 2**20
# Summaries are outside the budget, and a large one would save little.
LARGEST_SHARE = 1 / 16
_VERSION = 1


def read(folders: Folders, segment: Segment) -> bytes | None:
    """Return the summary's lines, if they are those of the segment as it was listed."""
    with failures.ignored(), segments.checksum_folder(folders) as folder:
        data = folders.read_file(folder.fd, segment.id + SUMMARY, segments.SEGMENT_BYTES + 2**20)
        header, _, lines = data.partition(b"\n")
        if header == _header(segment.size, segment.modified_us, lines):
            return SummaryLines(lines)
    return None


def try_to_write(store: SpoolAccess, segment: Segment, known: bytes | None = None) -> None:
    with suppress(OSError, MemoryError):
        store.run_reading("summarise a segment of", partial(write, segment=segment, known=known))


def write(folders: Folders, segment: Segment, known: bytes | None = None) -> None:
    """Summarise a segment, if it is sound and that is worth while. A later row undoes this.

    `known` is the summary of an exact copy of the segment, at the size that `segment` gives.
    """
    with segments.open_rows(folders, segment, syscalls.READ) as rows:
        status, cursor = syscalls.status(rows.fd), Cursor()
        lines = known if status.st_size == segment.size else None
        if lines is None and status.st_size >= SMALLEST_BYTES:
            with Scan(folders, segment, cursor) as scan:
                batches = (span.data for span in scan.spans())
                lines = summarised(batches, int(status.st_size * LARGEST_SHARE))
        name = segment.id + SUMMARY
        with segments.checksum_folder(folders) as folder:
            syscalls.unlink(folder.fd, name)
            if lines is None or cursor.problems or not cursor.is_plain:
                return
            header = _header(status.st_size, status.st_mtime_ns // 1000, lines)
            with folders.open(folder.fd, name, syscalls.CREATE_NEW) as file:
                syscalls.write(file.fd, 0, header + b"\n" + lines)
            if not syscalls.status(rows.fd).st_nlink:  # It was removed meanwhile.
                syscalls.unlink(folder.fd, name)


def _header(size: int, modified_us: int, lines: bytes) -> bytes:
    fields = crc32(lines), _VERSION, modified_us, size
    return b'{"crc":%d,"format":%d,"modified_us":%d,"size":%d}' % fields
