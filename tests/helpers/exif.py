"""EXIF metadata for test images."""

import struct

from PIL import ExifTags, Image

# An entry of an image file directory: tag, type, count, and value or offset.
_pack_entry = struct.Struct("<HHII").pack
# Orientation 6, and a GPSAltitude of -12 stored as a signed rational.
SIGNED_GPS_EXIF = b"".join(
    [
        b"Exif\0\0II*\0\x08\0\0\0",
        b"\2\0" + _pack_entry(0x112, 3, 1, 6) + _pack_entry(0x8825, 4, 1, 38) + bytes(4),
        b"\1\0" + _pack_entry(6, 10, 1, 56) + bytes(4) + struct.pack("<2i", -12, 1),
    ]
)


def make_orientation_exif(orientation):
    """Return EXIF metadata that has only the Orientation tag."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif
