"""Matches the ways to write a language: `fr`, `fra`, `fr_XX` and `fra_Latn` are all French."""

import re
from collections.abc import Collection

# ISO 639-1's codes, each with that of ISO 639-3. Some OPUS models write Japanese as "jap".
_ISO_CODES = """
aa:aar ab:abk ae:ave af:afr ak:aka am:amh an:arg ar:ara as:asm av:ava ay:aym az:aze ba:bak be:bel bg:bul
bi:bis bm:bam bn:ben bo:bod br:bre bs:bos ca:cat ce:che ch:cha co:cos cr:cre cs:ces cu:chu cv:chv cy:cym
da:dan de:deu dv:div dz:dzo ee:ewe el:ell en:eng eo:epo es:spa et:est eu:eus fa:fas ff:ful fi:fin fj:fij
fo:fao fr:fra fy:fry ga:gle gd:gla gl:glg gn:grn gu:guj gv:glv ha:hau he:heb hi:hin ho:hmo hr:hrv ht:hat
hu:hun hy:hye hz:her ia:ina id:ind ie:ile ig:ibo ii:iii ik:ipk io:ido is:isl it:ita iu:iku ja:jpn jv:jav
ka:kat kg:kon ki:kik kj:kua kk:kaz kl:kal km:khm kn:kan ko:kor kr:kau ks:kas ku:kur kv:kom kw:cor ky:kir
la:lat lb:ltz lg:lug li:lim ln:lin lo:lao lt:lit lu:lub lv:lav mg:mlg mh:mah mi:mri mk:mkd ml:mal mn:mon
mr:mar ms:msa mt:mlt my:mya na:nau nb:nob nd:nde ne:nep ng:ndo nl:nld nn:nno no:nor nr:nbl nv:nav ny:nya
oc:oci oj:oji om:orm or:ori os:oss pa:pan pi:pli pl:pol ps:pus pt:por qu:que rm:roh rn:run ro:ron ru:rus
rw:kin sa:san sc:srd sd:snd se:sme sg:sag sh:hbs si:sin sk:slk sl:slv sm:smo sn:sna so:som sq:sqi sr:srp
ss:ssw st:sot su:sun sv:swe sw:swa ta:tam te:tel tg:tgk th:tha ti:tir tk:tuk tl:tgl tn:tsn to:ton tr:tur
ts:tso tt:tat tw:twi ty:tah ug:uig uk:ukr ur:urd uz:uzb ve:ven vi:vie vo:vol wa:wln wo:wol xh:xho yi:yid
yo:yor za:zha zh:zho zu:zul jap:jpn
"""
_THREE_LETTERS = dict(pair.split(":") for pair in _ISO_CODES.split())
# Here a region or a script chooses how the language is written, so zh_TW is not just zh.
_SEVERAL_SCRIPTS = ("zho", "srp")


def find_code(asked: str, codes: Collection[str]) -> str | None:
    """Returns the one of a model's codes that means the asked language, or None if none or several do."""
    if asked in codes:
        return asked
    language, variant = _split(asked)
    variants = {}
    for code in codes:
        code_language, code_variant = _split(code)
        if code_language == language:
            variants[code_variant] = code
    if variant in variants:
        return variants[variant]
    if not variant and len(variants) == 1:
        return variants.popitem()[1]
    if language in _SEVERAL_SCRIPTS:
        return None
    return variants.get("")


def is_one_language(code: str) -> bool:
    """Returns whether the code names a single language that ISO 639-1 lists.

    A group such as `ROMANCE` or `mul` does not, nor does a language that has no code of two letters.
    """
    language, _ = _split(code)
    return language in _THREE_LETTERS.values()


def _split(code: str) -> tuple[str, str]:
    """Splits a code into its language, in three letters where possible, and its region or script."""
    language, *variant = re.split(r"[-_]", code.lower())
    return _THREE_LETTERS.get(language, language), "_".join(variant)
