"""Which formats are opened, and the names of those that are not. Content decides, never a file's name."""

import re
from importlib.util import find_spec

# Pillow's names. No other decoder is ever given a stranger's bytes.
OPENED = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM")
ADVICE = "Use JPEG, PNG, WebP, AVIF, TIFF, BMP, GIF or PNM."

_HEIC = "HEIC (HEIF)"
# Their wheels hold libraries under the LGPL and the GPL, for a patented codec, so neither is shipped unasked.
_HEIC_DECODERS = ("pi_heif", "pillow_heif")

_LISTED = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "WebP": rb"RIFF....WEBP",
    "AVIF": rb"....ftyp(....){0,8}avi[fs]",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "BMP": rb"BM....\0\0\0\0",
    "GIF": rb"GIF8[79]a",
    "PNM": rb"P[1-6]\s",
}
_OTHERS = {
    _HEIC: rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1)",
    "Canon raw (CR3)": rb"....ftypcrx ",
    "video (MP4 or QuickTime)": rb"....ftyp",
    "video (WebM or Matroska)": rb"\x1aE\xdf\xa3",
    "video (AVI)": rb"RIFF....AVI ",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG 2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "JPEG XR": rb"II\xbc",
    "Photoshop (PSD)": rb"8BPS",
    "GIMP (XCF)": rb"gimp xcf",
    "PDF": rb"%PDF",
    "PostScript (EPS)": rb"%!PS|\xc5\xd0\xd3\xc6",
    "SVG": rb"(\xef\xbb\xbf)?\s*(<[?!].*)?<svg",
    "HTML or XML": rb"(\xef\xbb\xbf)?\s*<[!?a-zA-Z]",
    "JSON": rb"\s*(\{\s*[\"}]|\[\s*[\[{\"\d])",
    "ICO": rb"\0\0\x01\0",
    "ICNS": rb"icns",
    "OpenEXR": rb"v/1\x01",
    "Radiance HDR": rb"#\?(RADIANCE|RGBE)",
    "DICOM": rb".{128}DICM",
    "FITS": rb"SIMPLE  =",
    "DDS": rb"DDS ",
    "QOI": rb"qoif",
    "PCX": rb"\x0a[\0\x02\x03\x05]\x01[\x01\x02\x04\x08]",
    "SGI": rb"\x01\xda[\0\x01][\x01\x02]",
    "TGA": rb".(\0[\x02\x03\x0a\x0b]|\x01[\x01\x09])\0\0..[\0\x0f\x10\x18\x20]\0\0\0\0",
    "XBM": rb"#define \S*_width",
    "XPM": rb"/\* XPM",
    "PAM": rb"P7\s",
    "NumPy (.npy)": rb"\x93NUMPY",
    "ZIP": rb"PK\x03\x04",
    "gzip": rb"\x1f\x8b",
    "base64 text": rb"\"?(data:image/|/9j/|iVBORw0)",
}
_UNOPENED_PHOTOGRAPHS = ("HEIC (HEIF)", "Canon raw (CR3)", "JPEG XL", "JPEG 2000", "OpenEXR", "DICOM")


def heic_decoder(data: bytes) -> str | None:
    """The module that can open `data`, if it is HEIC and the user has added one."""
    if data[4:8] != b"ftyp" or is_listed(data) or _match(_OTHERS, data) != _HEIC:
        return None
    return next(filter(find_spec, _HEIC_DECODERS), None)


def is_listed(data: bytes) -> bool:
    return _match(_LISTED, data) is not None


def is_picture(data: bytes) -> bool:
    """Whether a file that begins so is a photograph, even of a format that is not opened."""
    return is_listed(data) or _match(_OTHERS, data) in _UNOPENED_PHOTOGRAPHS


def why_unopened(data: bytes) -> str:
    """The reason that no listed decoder took these bytes."""
    if not data:
        return f"The picture is empty. {ADVICE}"
    if name := _match(_LISTED, data) or (heic_decoder(data) and _HEIC):
        return f"The {name} picture is damaged, or of a variant that cannot be read."
    if (name := _match(_OTHERS, data)) == _HEIC:
        return (
            f"This is {name}, which is not a supported picture format without a decoder. {ADVICE} "
            "Or build the model with a REQUIREMENTS file that lists pi-heif."
        )
    if name:
        return f"This is {name}, which is not a supported picture format. {ADVICE}"
    return f"This is not a picture in a known format. {ADVICE}"


def _match(signatures: dict[str, bytes], data: bytes) -> str | None:
    head = data[:1024]
    return next((name for name, start in signatures.items() if re.match(start, head, re.DOTALL)), None)
