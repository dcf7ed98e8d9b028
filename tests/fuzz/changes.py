"""Ways to make a new input from a valid one. Each takes a Random, the input and the target's own words."""

import io
import json
import re
import tarfile
import zipfile

MARKS = [
    *(bytes([mark]) for mark in b"\"'\\,;\t|\n\r []{}:=.-#*%\0\x1a\x1f\x81\xe9\xff"),
    *(text.encode() for text in (*"\ufeff\u2028好🙂²٣İ", "\r\n", '""', "\\ud800", "\\u0000")),
    *(b"-1", b"0", b"1e999", b"nan", b"inf", b"2.000", b"0,7", b"true", b"null", b"9" * 20, b"9" * 5000),
    *(opener * 2000 for opener in (b"[", b"(", b'{"a":', b"a.")),
]  # fmt: skip
VALUES = [
    None, True, False, 0, 1, -1, 2, 0.5, 2**31, 2**64, 10**400, 1e308, "", " ", "a", "5", "true", "\ud800",
    "\0", "²", "9" * 5000, [], {}, [[]], [None], [1], [[1]], ["a", "b"], [""], {"": None}, {"type": []},
]  # fmt: skip


def text(chance, data, words):
    """Edits whole tokens or lines more often than bytes, so that most of the structure survives."""
    for _ in range(chance.choice([1, 1, 2, 4])):
        pieces = re.findall(chance.choice([rb"\w+|\W", rb"\w+|\W", rb"[^\n]*\n?", rb"(?s)."]), data) or [b""]
        at, other = chance.randrange(len(pieces)), chance.choice(pieces)
        word = chance.choice(words).encode() if words and chance.random() < 0.5 else chance.choice(MARKS)
        pieces[at : len(pieces) if chance.random() < 0.05 else at + 1] = chance.choice(
            [[], [word], [word], [word, pieces[at]], [other], [other, pieces[at]], [chance.randbytes(1)]]
        )
        if chance.random() < 0.01:  # depth, length and the edges of chunks
            pieces.insert(
                at, b"".join(pieces[at : at + chance.randint(1, 4)])[:40] * chance.choice([70, 3000])
            )
        data = b"".join(pieces)[:150_000]
    return data


def tree(chance, data, words):
    """Edits the values of a JSON text, which stays JSON."""
    root = [json.loads(data)]
    for _ in range(chance.choice([1, 1, 2, 3])):
        places = list(_places(root))
        holder, key = chance.choice(places)
        other, its_key = chance.choice(places)
        new = json.loads(
            json.dumps(chance.choice([*chance.sample(VALUES, 3), chance.choice(words), other[its_key]]))
        )
        if isinstance(holder, dict) and chance.random() < 0.6:
            if chance.random() < 0.2:
                del holder[key]
            holder[chance.choice(words)] = new
        else:
            holder[key] = chance.choice([new, new, [holder[key], new], {chance.choice(words): holder[key]}])
    return json.dumps(root[0]).encode()


def surrogate(chance, data, words):
    """Gives one key of a JSON object a value that holds half a surrogate pair, which has no UTF-8."""
    half = chance.choice(["\ud800", "a\udfff", '"\ud800"', '["\ud800"]', '{"\ud800": 1}'])
    value = chance.choice([half, half, [half], [[half]], {half: 1}, {"type": "regex", "value": half}])
    body = json.loads(data)
    if not isinstance(body, dict):
        body = {"inputs": body}
    return json.dumps(body | {chance.choice(words): value}).encode()


def request(chance, data, words):
    """Adds a surrogate, edits values, or makes the list of end tokens long. Each beam tries all of them."""
    if chance.random() < 0.7:
        return chance.choice([surrogate, tree])(chance, data, words)
    body = {
        "inputs": "a",
        "num_beams": chance.choice([2, 8, 32]),
        "top_n_tokens": chance.choice([0, 20]),
        "eos_token_id": list(range(chance.choice([2, 16, 64, 4096]))),
    }
    return json.dumps(body).encode()


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])


def archive(chance, data, words):
    """Packs odd members soundly, since checksums stop most damage at the door, or damages a few bytes."""
    if chance.random() < 0.5:
        kinds = [tarfile.REGTYPE] * 4 + [
            tarfile.DIRTYPE,
            tarfile.SYMTYPE,
            tarfile.LNKTYPE,
            tarfile.FIFOTYPE,
            b"S",
            b"?",
        ]
        members = [
            (chance.choice(words), chance.choice(kinds), chance.choice(words))
            for _ in range(chance.randrange(4))
        ]
        return pack(chance.choice(["", "gz", "bz2", "zip"]), members)
    return damage(chance, data, words)


def damage(chance, data, words):
    """Changes a few bytes of a binary file, and may cut it short."""
    damaged = bytearray(data[: chance.choice([None, None, None, chance.randrange(len(data) + 1)])])
    filled = [at for at, byte in enumerate(damaged) if byte or len(damaged) < 2000]
    for at in chance.sample(filled, min(len(filled), chance.randint(1, 3))):
        damaged[at] = chance.choice([0, 1, 255, chance.randrange(256)])
    return bytes(damaged)


def pack(kind, members):
    """Each member is a name, a type, and a link's target, which is also a file's content."""
    file = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(file, "w") as zipped:
            for name, target in {name.partition("\0")[0]: target for name, _, target in members}.items():
                zipped.writestr(zipfile.ZipInfo(name), target, zipfile.ZIP_DEFLATED)
        return file.getvalue()
    with tarfile.open(fileobj=file, mode=f"w:{kind}") as tar:
        for name, member_type, target in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = member_type, target
            member.size = len(target.encode()) * member.isfile()
            tar.addfile(member, io.BytesIO(target.encode()))
    packed = file.getvalue()
    return packed[:4] + bytes(4) + packed[8:] if kind == "gz" else packed  # without gzip's time of day
