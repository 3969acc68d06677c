"""The text of a plain-text or PDF file."""

import io
import logging
from pathlib import Path

from transom.errors import TransomError

MAX_FILE_BYTES = 256 << 20
MAX_CHARACTERS = 32_000_000  # about eight million tokens


def read_document(path: str | Path, encoding: str = "utf-8") -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise TransomError(f"Cannot read {path}: {error.strerror}. Give the path of a text or PDF file.") from None
    return parse_document(data, str(path), encoding)


def parse_document(data: bytes, name: str = "The file", encoding: str = "utf-8") -> str:
    """`name` appears in messages only; a PDF is known by its first bytes."""
    if len(data) > MAX_FILE_BYTES:
        raise TransomError(f"{name} is larger than {MAX_FILE_BYTES >> 20} MiB; split it.")
    text = _pdf_text(data, name) if data[:1024].lstrip().startswith(b"%PDF-") else _plain_text(data, name, encoding)
    if len(text) > MAX_CHARACTERS:
        raise TransomError(f"{name} holds more than {MAX_CHARACTERS:,} characters; split it.")
    if not text.strip():
        raise TransomError(f"{name} is empty; give a file that holds text.")
    return text


def _plain_text(data: bytes, name: str, encoding: str) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding).read()  # every kind of line end becomes \n
    except LookupError:
        raise TransomError(f"{encoding!r} is not a text encoding; try utf-8, utf-16 or cp1252.") from None
    except UnicodeError:
        raise TransomError(
            f"{name} is neither a PDF nor {encoding} text; save it as UTF-8 text, or name its encoding."
        ) from None
    if "\0" in text:
        raise TransomError(f"{name} holds NUL bytes, so it is binary or not {encoding}; save it as UTF-8 text or PDF.")
    return text.removeprefix("\ufeff")


def _pdf_text(data: bytes, name: str) -> str:
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # its warnings quote the file's content
    pages, length = [], 0
    try:
        for page in pypdf.PdfReader(io.BytesIO(data)).pages:
            pages.append(page.extract_text())
            length += len(pages[-1])
            if length > MAX_CHARACTERS:
                break
    except pypdf.errors.FileNotDecryptedError:
        raise TransomError(f"{name} is a PDF locked by a password; save a copy without one.") from None
    except Exception:  # a damaged file can fail anywhere in the parser
        raise TransomError(f"{name} is a damaged or incomplete PDF; export or download it again.") from None
    if (blank := sum(not page.strip() for page in pages)) > len(pages) / 2:
        where = f"on {blank} of its {len(pages)} pages"
        raise TransomError(f"{name} is a PDF without text {where}, probably a scan; run it through OCR first.")
    text = "\n\n".join(pages)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # fonts can map to half a character
