"""What a cell shows in each number format."""

import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sagegen_deploy.tables.workbook.format_codes import BUILT_IN_CODES, FormatError
from sagegen_deploy.tables.workbook.number_formats import show_number, show_text
from sagegen_deploy.tables.workbook.serial_dates import EPOCH_1900, EPOCH_1904

FEBRUARY_FIRST = 45323  # of 2024, a Thursday
EVENING = FEBRUARY_FIRST + (18 * 3600 + 5 * 60 + 9.25) / 86400
ACCOUNTING = '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)'
PHONE = "[<=9999999]###\\-####;\\(###\\)\\ ###\\-####"
SCALED = '[>=1000000]0.0,,"M";[>=1000]0.0,"K";0'


@pytest.mark.parametrize(
    ("code", "number", "shown"),
    [
        ("00000", 2134, "02134"),
        ("0%", 0.15, "15%"),
        ('"$"#,##0.00', 1234.5, "$1,234.50"),
        ("General", 0.1 + 0.2, "0.3"),
        ("General", 3.0, "3"),
        ("General", 1234567890123456789, "1234567890123456789"),
        ("General", 0.00001, "0.00001"),
        ("General", -1.5e-20, "-1.5E-20"),
        ('General" kg"', -2.5, "-2.5 kg"),
        ("@", -12.5, "-12.5"),
        ("0", 2.5, "3"),
        ("0.00", 2.675, "2.68"),
        ("0.00", -0.004, "0.00"),
        ("0.0#", 2, "2.0"),
        ("#.00", 0.5, ".50"),
        ("#,##0", -999999.5, "-1,000,000"),
        ("0,000", 5, "0,005"),
        ("000-00-0000", 12345678, "012-34-5678"),
        (PHONE, 5551234, "555-1234"),
        (PHONE, 2125551234, "(212) 555-1234"),
        (ACCOUNTING, 1234.5, "$1,234.50"),
        (ACCOUNTING, -1234.5, "$(1,234.50)"),
        (ACCOUNTING, 0, "$-"),
        ("#,##0.00\\ [$€-407];[Red]\\-#,##0.00\\ [$€-407]", -5, "-5.00 €"),
        ("[$£-809]#,##0", -5, "-£5"),
        ("+0.0%;-0.0%;0.0%", 0.031, "+3.1%"),
        ("0\\%", 15, "15%"),
        ('0.00" Dr";0.00" Cr"', -5, "5.00 Cr"),
        ('"$"0.00_);[Red]"$"0.00', -5, "-$5.00"),  # a prompt has no red
        ("[Red][<=-100]0;[Blue]0.0", -200, "-200"),
        ("[>=0]0.0;(0.00)", -1, "(1.00)"),
        (SCALED, 12345678, "12.3M"),
        (SCALED, 1500, "1.5K"),
        (SCALED, -15, "-15"),
        ("[>=100000]##\\,##\\,##0;##,##0", 1234567, "12,34,567"),
        ('"Yes";"Yes";"No"', -1, "Yes"),
        ('"Yes";"Yes";"No"', 0, "No"),
        (";;;", -5, ""),
        ("0.00E+00", 12345, "1.23E+04"),
        ("0.00E+00", 0.0009999, "1.00E-03"),
        ("##0.0E+0", 12345, "12.3E+3"),
        ("# ?/?", 1.5, "1 1/2"),
        ("# ??/??", -0.3125, "-5/16"),
        ("# ?/4", 1.5, "1 2/4"),
        ("# ?/?", 2, "2"),
        ("# ?/?", 0, "0"),
        ("?/?", 1.5, "3/2"),
        (BUILT_IN_CODES[14], FEBRUARY_FIRST, "2024-02-01"),
        ("DD.MM.YYYY", EVENING, "01.02.2024"),
        ("yyyy-mm-dd", FEBRUARY_FIRST + 0.999999, "2024-02-01"),
        ("yyyy-mm-dd", 1, "1900-01-01"),
        ("yyyy-mm-dd", 61, "1900-03-01"),
        ("m/d/yy h:mm AM/PM", EVENING, "2/1/24 6:05 PM"),
        ("[$-F800]dddd\\,\\ mmmm\\ d\\,\\ yyyy", EVENING, "Thursday, February 1, 2024"),
        ("d-mmm-yy;@", EVENING, "1-Feb-24"),
        ("[$-407]d\\.\\ mmmm\\ yyyy", EVENING, "1. Februar 2024"),
        ("[$-fr-FR]dddd d mmmm", EVENING, "jeudi 1 février"),
        ("[$-419]d mmmm", EVENING, "1 февраля"),
        ("[$-419]mmmm yyyy", EVENING, "февраль 2024"),
        ('[$-411]yyyy"年"m"月"d"日"(aaa)', EVENING, "2024年2月1日(木)"),
        ("[$-1010409]d/m/yyyy", EVENING, "1/2/2024"),
        ("hh:mm:ss.00", EVENING, "18:05:09.25"),
        ("mm:ss", EVENING, "05:09"),
        ("h:mm", 0.7 - 0.2, "12:00"),
        ("h AM/PM", 0, "12 AM"),
        ("[h]:mm:ss", 1.5, "36:00:00"),
        ("[h]:mm", -0.0625, "-1:30"),
        ("[mm]:ss", 0.0625, "90:00"),
    ],
)
def test_a_number_is_shown_in_its_format(code, number, shown):
    assert show_number(number, code, EPOCH_1900).text == shown


@pytest.mark.parametrize(
    ("code", "number", "epoch", "value"),
    [
        ("0%", 0.15, EPOCH_1900, 0.15),
        ("mmm", FEBRUARY_FIRST, EPOCH_1900, datetime.date(2024, 2, 1)),
        ("mmm", FEBRUARY_FIRST - 1462, EPOCH_1904, datetime.date(2024, 2, 1)),
        ("mmm", EVENING, EPOCH_1900, datetime.datetime(2024, 2, 1, 18, 5, 9, 250_000)),
        ("h:mm", 0.75, EPOCH_1900, datetime.time(18)),
        ("[h]:mm", 1.5, EPOCH_1900, datetime.timedelta(hours=36)),
    ],
)
def test_a_format_gives_the_value_its_type(code, number, epoch, value):
    assert show_number(number, code, epoch).value == value


@pytest.mark.parametrize(
    ("code", "shown"),
    [("0.00", " a  b"), (ACCOUNTING, " a  b"), ('"No. "@', "No.  a  b"), (";;;", ""), ("d/m;@", " a  b")],
)
def test_a_text_keeps_its_spaces_in_any_format(code, shown):
    assert show_text(" a  b", code) == shown


@pytest.mark.parametrize(
    ("code", "number", "words"),
    [
        ("[DBNum1]General", 5, "DBNum1"),
        ("[$-411]ggge", FEBRUARY_FIRST, "era"),
        ("[$-1070000]d/m/yyyy", FEBRUARY_FIRST, "Gregorian"),
        ("[$-th-TH,107]d/m/yyyy", FEBRUARY_FIRST, "Gregorian"),
        ("[$-qq-QQ]mmmm", FEBRUARY_FIRST, "language"),
        ("yyyy", 3e6, "too large"),
        ("d/m/yyyy", 0, "no date"),
        ("0" * 256, 1, "255 characters"),
    ],
)
def test_what_cannot_be_rendered_is_named(code, number, words):
    with pytest.raises(FormatError, match=words):
        show_number(number, code, EPOCH_1900)


PIECES = [
    *'0#?.,%/@; -4"\\_*dmyhs',
    "E+",
    "[h]",
    "AM/PM",
    "General",
    "[<0]",
    "[>9]",
    "[$-407]",
    "[$-,]",
    "aaa",
]


@given(st.lists(st.sampled_from(PIECES)).map("".join), st.floats() | st.integers(-(10**30), 10**30))
def test_any_code_gives_a_short_text_or_a_named_refusal(code, number):
    try:
        assert len(show_number(number, code, EPOCH_1900).text) < 2000
    except FormatError as error:
        assert str(error)
