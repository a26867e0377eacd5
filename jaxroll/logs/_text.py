"""What writers and readers agree on about a log's bytes: the longest line, and the encodings."""

import charset_normalizer

MAX_LINE_BYTES = 1 << 20
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]  # Any bytes are valid in the last.


def decode(data: bytes) -> str:
    """Returns the text, without a BOM, in the first of the encodings that fits it."""
    # chunk_size=0 turns off the scoring of text as a language, which misjudges short tables.
    matches = charset_normalizer.from_bytes(
        data, cp_isolation=_ENCODINGS, steps=1, chunk_size=0, preemptive_behaviour=False
    )
    return str(matches.best())
