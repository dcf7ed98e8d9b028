"""A workbook as a zip file of XML parts, which are read in pieces and within limits."""

import codecs
import posixpath
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote
from xml.parsers import expat

from sagegen.errors import TooLargeError, UnreadableBodyError, quote
from sagegen.protocol.limits import MEGABYTE

# The parts may unpack to BASE_BYTES, and to BYTES_A_BYTE more for each byte of the file. Sheets pack to
# between a fifth and a thirtieth.
BASE_BYTES = 32 * MEGABYTE
BYTES_A_BYTE = 200
MAX_TAG_BYTES = 4 * MEGABYTE
MAX_DEPTH = 64
MAX_ELEMENTS = 500_000  # in a part that is kept whole. Excel allows 65,490 styles
CHUNK_BYTES = 64 * 1024
_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"


class Element(NamedTuple):
    name: str  # like the parent's, without a namespace's prefix
    parent: str
    attributes: dict[str, str]
    offset: int  # of its start tag, in bytes


class Relationship(NamedTuple):
    kind: str  # such as "worksheet"
    part: str


class PartHandler:
    """The base of the handlers that get a part's XML elements in order, without namespace prefixes."""

    def __init__(self) -> None:
        self.open_elements = [""]
        self.parser = expat.ParserCreate()
        self.parser.buffer_text = True
        self.parser.StartElementHandler = self._on_start
        self.parser.EndElementHandler = self._on_end
        self.parser.StartDoctypeDeclHandler = self._refuse_doctype

    def start(self, name: str, attributes: dict[str, str]) -> None:
        """Handles an element's start tag. The element is not yet among `open_elements`."""

    def end(self, name: str) -> None:
        """Handles an element's end tag."""

    def _on_start(self, tag: str, attributes: dict[str, str]) -> None:
        """Passes expat's start tag on to `start`, and refuses XML that is nested too deep."""
        name = tag.rpartition(":")[2]
        self.start(name, attributes)
        self.open_elements.append(name)
        if len(self.open_elements) > MAX_DEPTH:
            raise ValueError(f"its XML is nested over {MAX_DEPTH} deep")

    def _on_end(self, tag: str) -> None:
        """Passes expat's end tag on to `end`."""
        self.end(self.open_elements.pop())

    def _refuse_doctype(self, *declaration: object) -> None:
        raise ValueError("its XML has a DOCTYPE, which Excel does not allow either")


class ElementList(PartHandler):
    """Collects all the elements of a part."""

    def __init__(self) -> None:
        super().__init__()
        self.elements: list[Element] = []

    def start(self, name: str, attributes: dict[str, str]) -> None:
        self.elements.append(Element(name, self.open_elements[-1], attributes, self.parser.CurrentByteIndex))
        if len(self.elements) > MAX_ELEMENTS:
            raise ValueError(f"it has over {MAX_ELEMENTS:,} styles, names or other settings")


class Archive:
    """An open .xlsx or .xlsm file. A part is one file in it, and its name is found in any letter case."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            if file.read(len(_OLE_SIGNATURE)) == _OLE_SIGNATURE:
                raise UnreadableBodyError(
                    f"{path.name} has a password, or is an old .xls file. Save it as .xlsx, with no password."
                )
        self.zip = zipfile.ZipFile(path)
        self._entries = {entry.filename.lower().replace("\\", "/"): entry for entry in self.zip.infolist()}
        try:
            self._check_size(path)
        except BaseException:
            self.zip.close()
            raise

    def entry(self, part: str) -> zipfile.ZipInfo:
        """Returns a part's entry in the zip file. Raises ValueError if it is missing."""
        if part.lower() not in self._entries:
            raise ValueError(f"it lacks the part {quote(part)}")
        return self._entries[part.lower()]

    def chunks(self, part: str) -> Iterator[bytes]:
        """Yields a part's unpacked bytes, a piece at a time."""
        with self.zip.open(self.entry(part)) as file:
            while chunk := file.read(CHUNK_BYTES):
                yield chunk

    def parse(self, part: str, handler: PartHandler) -> Iterator[None]:
        """Feeds a part to the handler, and pauses after each chunk."""
        num_bytes_fed = 0
        for chunk in self.chunks(part):
            if not num_bytes_fed and chunk.startswith(
                (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"<\0", b"\0<")
            ):
                raise ValueError("its XML is not in UTF-8. Open it in Excel and save it again")
            handler.parser.Parse(chunk, False)
            num_bytes_fed += len(chunk)
            if num_bytes_fed - handler.parser.CurrentByteIndex > MAX_TAG_BYTES:
                raise ValueError(f"it has an XML tag of over {MAX_TAG_BYTES // MEGABYTE} MB")
            yield
        handler.parser.Parse(b"", True)
        yield

    def parse_whole(self, part: str, handler: PartHandler) -> None:
        """Feeds all of a part to the handler."""
        for _ in self.parse(part, handler):
            pass

    def elements(self, part: str) -> list[Element]:
        """Returns all the elements of a small part."""
        handler = ElementList()
        self.parse_whole(part, handler)
        return handler.elements

    def relationships(self, part: str) -> dict[str, Relationship]:
        """Returns the parts that a part refers to, by their ids. The part "" is the file itself."""
        folder, name = posixpath.split(part)
        listing = posixpath.join(folder, "_rels", f"{name}.rels")
        if listing.lower() not in self._entries:
            return {}
        found = {}
        for element in self.elements(listing):
            if element.name == "Relationship":
                kind = element.attributes["Type"].rpartition("/")[2]
                target = posixpath.join("/", folder, unquote(element.attributes["Target"]))
                found[element.attributes["Id"]] = Relationship(kind, posixpath.normpath(target).lstrip("/"))
        return found

    def related_parts(self, part: str, kind: str) -> list[str]:
        """Returns the parts of one kind, such as "styles", that a part refers to."""
        parts = (related.part for related in self.relationships(part).values() if related.kind == kind)
        return list(dict.fromkeys(parts))

    def _check_size(self, path: Path) -> None:
        """Refuses a file that unpacks to too much, or that is packed in a way that Excel does not read.

        zipfile gives no more of a part than its stated size, so that size can be trusted.
        """
        entries = self.zip.infolist()
        if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
            raise ValueError("it is packed in a way that Excel does not read either")
        unpacked = sum(entry.file_size for entry in entries)
        limit = BASE_BYTES + BYTES_A_BYTE * path.stat().st_size
        if unpacked > limit:
            raise TooLargeError(
                f"{path.name} unpacks to {unpacked // MEGABYTE:,} MB of XML, over the limit of "
                f"{limit // MEGABYTE:,} MB for a file of its size. Save the sheet as CSV."
            )
