"""Compiled loops that write a reply's locations as protobuf or as JSON.

With an object for each location, 64 of them take longer than all the rest of a call. A URI is a text that depends on
the storage and the spec, three numbers, and another such text; so the loops copy prepared texts and print numbers.
"""

import numpy as np
from numpy.typing import NDArray

from kvcluster._core.kernels import kernel, subroutine
from kvcluster._core.types import BoolArray, Int64Array, Records

Bytes = NDArray[np.uint8]

# The texts of a storage and a spec: what opens a location, what opens the spec, and its URI's start and end.
OPENING, NAME, PREFIX, SUFFIX = range(4)
# No more than this is written around the texts, for each spec and for each location.
SLACK_BYTES = 96

_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_BLKID = np.frombuffer(b"?blkid=", np.uint8)
_JSON_SPECS = np.frombuffer(b',"location_specs":[', np.uint8)
_JSON_END = np.frombuffer(b"]},", np.uint8)
_JSON_BARE = np.frombuffer(b'{"type":"ST_UNSPECIFIED","spec_size":0,"location_specs":[]},', np.uint8)
_COMMA, _UNDERSCORE = b",_"
_TAG_DIGITS = 16
# Field 3 of `CacheLocation`, with a length.
_SPECS_TAG = 3 << 3 | 2


@kernel
def write_json(
    out: Bytes, places: Records, positions: Int64Array, hits: BoolArray, miss: Bytes, texts: Bytes, spans: Int64Array
) -> int:
    """An entry and a comma for each of `positions`. `spans[storage, spec, text]` is a start and an end in `texts`."""
    at = end = 0
    for position in positions:
        first, end = _rows_of(places, end, position)
        if len(hits) and not hits[position]:
            at = _put(out, at, miss)
            out[at] = _COMMA
            at += 1
        elif first == end:
            at = _put(out, at, _JSON_BARE)
        else:
            at = _put_text(out, at, texts, spans, places[first], OPENING)
            at = _put(out, _put_decimal(out, at, end - first), _JSON_SPECS)
            for row in range(first, end):
                at = _put_uri(out, _put_text(out, at, texts, spans, places[row], NAME), texts, spans, places[row])
                out[at] = _COMMA
                at += 1
            at = _put(out, at - 1, _JSON_END)
    return at


@kernel
def write_protobuf(
    out: Bytes,
    places: Records,
    positions: Int64Array,
    hits: BoolArray,
    miss: Bytes,
    texts: Bytes,
    spans: Int64Array,
    tag: int,
) -> int:
    """The same entries, each as a field with this tag."""
    at = end = 0
    for position in positions:
        first, end = _rows_of(places, end, position)
        at = _put_varint(out, at, tag)
        if len(hits) and not hits[position]:
            at = _put(out, _put_varint(out, at, len(miss)), miss)
        elif first == end:
            at = _put_varint(out, at, 0)
        else:
            num_bytes = _text_bytes(spans, places[first], OPENING) + _varint_bytes(end - first)
            for row in range(first, end):
                spec_bytes = _spec_bytes(spans, places[row])
                num_bytes += 1 + _varint_bytes(spec_bytes) + spec_bytes
            at = _put_text(out, _put_varint(out, at, num_bytes), texts, spans, places[first], OPENING)
            at = _put_varint(out, at, end - first)
            for row in range(first, end):
                place = places[row]
                out[at] = _SPECS_TAG
                at = _put_text(out, _put_varint(out, at + 1, _spec_bytes(spans, place)), texts, spans, place, NAME)
                at = _put_uri(out, _put_varint(out, at, _uri_bytes(spans, place)), texts, spans, place)
    return at


@subroutine
def _rows_of(places: Records, first: int, position: int) -> tuple[int, int]:
    end = first
    while end < len(places) and places[end]["position"] == position:
        end += 1
    return first, end


@subroutine
def _put_uri(out: Bytes, at: int, texts: Bytes, spans: Int64Array, place: np.void) -> int:
    at = _put_hex(out, _put_text(out, at, texts, spans, place, PREFIX), place["file_key"], 1)
    out[at] = _UNDERSCORE
    at = _put(out, _put_hex(out, at + 1, place["file_tag"], _TAG_DIGITS), _BLKID)
    return _put_text(out, _put_decimal(out, at, np.int64(place["blkid"])), texts, spans, place, SUFFIX)


@subroutine
def _uri_bytes(spans: Int64Array, place: np.void) -> int:
    numbers = _hex_digits(place["file_key"]) + 1 + _TAG_DIGITS + _decimal_digits(np.int64(place["blkid"]))
    return _text_bytes(spans, place, PREFIX) + numbers + len(_BLKID) + _text_bytes(spans, place, SUFFIX)


@subroutine
def _spec_bytes(spans: Int64Array, place: np.void) -> int:
    uri_bytes = _uri_bytes(spans, place)
    return _text_bytes(spans, place, NAME) + _varint_bytes(uri_bytes) + uri_bytes


@subroutine
def _text_bytes(spans: Int64Array, place: np.void, text: int) -> int:
    span = spans[place["storage"], place["spec"], text]
    return int(span[1] - span[0])


@subroutine
def _put_text(out: Bytes, at: int, texts: Bytes, spans: Int64Array, place: np.void, text: int) -> int:
    span = spans[place["storage"], place["spec"], text]
    return _put(out, at, texts[span[0] : span[1]])


@subroutine
def _put(out: Bytes, at: int, data: Bytes) -> int:
    target = out[at:]
    for index in range(len(data)):
        target[index] = data[index]
    return at + len(data)


@subroutine
def _hex_digits(number: np.uint64) -> int:
    num_digits = 16
    while num_digits > 1 and not number >> np.uint64(4 * num_digits - 4):
        num_digits -= 1
    return num_digits


@subroutine
def _put_hex(out: Bytes, at: int, number: np.uint64, min_digits: int) -> int:
    end = at + max(min_digits, _hex_digits(number))
    for index in range(end - 1, at - 1, -1):
        out[index] = _DIGITS[number & np.uint64(15)]
        number >>= np.uint64(4)
    return end


@subroutine
def _decimal_digits(number: int) -> int:
    num_digits = 1
    while number >= 10:
        number //= 10
        num_digits += 1
    return num_digits


@subroutine
def _put_decimal(out: Bytes, at: int, number: int) -> int:
    end = at + _decimal_digits(number)
    for index in range(end - 1, at - 1, -1):
        out[index] = _DIGITS[number % 10]
        number //= 10
    return end


@subroutine
def _varint_bytes(number: int) -> int:
    num_bytes = 1
    while number >> 7 * num_bytes:
        num_bytes += 1
    return num_bytes


@subroutine
def _put_varint(out: Bytes, at: int, number: int) -> int:
    while number >= 0x80:
        out[at] = number & 0x7F | 0x80
        number >>= 7
        at += 1
    out[at] = number
    return at + 1
